/** One kind of one layer: a line for each statistic, in the band of all ranks, and its histograms. */

import { chartSource } from "./api.js";
import { element, keyed } from "./dom.js";
import { lineFigure } from "./figure.js";
import { histogramFigure } from "./histogram_figure.js";
import { kindTitle } from "./words.js";

const HEIGHT = 112;
const HISTOGRAMS = "";

/**
 * @param {import("./selection.js").Selection} selection
 * @param {string} kind
 */
export function tensorRow(selection, kind) {
  /** @type {ReturnType<typeof chartSource>[]} */
  const sources = [];
  const row = element("div", { class: "tensor-row" });
  /** @type {(keys: string[]) => any[]} */
  const figures = keyed(row, (key) => (key === HISTOGRAMS ? histogramFigure : lineFigure)(selection, HEIGHT));
  return {
    element: row,
    dispose: () => void figures([]),
    /**
     * @param {import("./index.js").Context} context
     * @param {string} layer
     * @param {string} ownName Within its module.
     * @param {string[]} ops
     */
    async update(context, layer, ownName, ops) {
      /** @type {import("./api.js").Tensor[]} */
      const answers = await Promise.all(
        ops.map((op, at) => (sources[at] ??= chartSource("tensor"))(context, { kind, layer, op })),
      );
      const histograms = answers[0]?.histograms;
      const parts = figures([...ops.map((_, at) => `${at}`), ...(histograms ? [HISTOGRAMS] : [])]);
      const drawings = answers.map(({ line, spread }, at) => {
        const name = spread ? `${ops[at]} on rank ${context.run.rank}` : ops[at];
        const series = line ? [{ name, line }] : [];
        return parts[at].draw(context, { title: kindTitle(kind), subject: ownName, file: layer, series, spread });
      });
      await Promise.all([...drawings, histograms && parts.at(-1).draw(context, `${kind}-${layer}`, histograms)]);
    },
  };
}
