/** The chosen layer's statistics over steps, with its gradient beside it. */

import { chartSource } from "./api.js";
import { changeDetector, element } from "./dom.js";
import { lineChart } from "./line_chart.js";
import { StepPlot } from "./plot.js";
import { isDark } from "./theme.js";
import { kindTitle, layerTitle } from "./words.js";

/** @typedef {{kind: string, lines: Record<string, import("./api.js").Line>}} Panel */

const COUNTS = ["nans", "infs"];
/** Statistics in one unit share a chart. */
const TOGETHER = [["max", "mean", "min"], COUNTS];
const HINT = "Click a cell or a layer's name to chart it here. By keyboard: Tab to the names, then ↑ and ↓.";

/**
 * @param {import("./selection.js").Selection} selection
 * @returns {import("./index.js").View}
 */
export function layerView(selection) {
  const source = chartSource("layer");
  const [shapeChanged, dataChanged] = [changeDetector(), changeDetector()];
  const title = element("h2");
  const hint = element("p", { class: "empty" });
  const columns = element("div", { class: "panels" });
  /** @type {{panel: number, ops: string[], plot: StepPlot}[]} */
  let charts = [];

  /** @param {Panel[]} panels */
  function rebuild(panels) {
    charts.forEach(({ plot }) => plot.dispose());
    charts = panels.flatMap(({ lines }, panel) =>
      chartedOps(lines).map((ops) => ({ panel, ops, plot: new StepPlot(selection) })),
    );
    const column = (/** @type {Panel} */ { kind }, /** @type {number} */ index) => {
      const figures = charts.filter(({ panel }) => panel === index).map(({ ops, plot }) => figure(ops, plot));
      return element("div", {}, element("h3", {}, kindTitle(kind)), ...figures);
    };
    columns.replaceChildren(...panels.map(column));
  }

  return {
    element: element("section", { class: "card layer", "aria-label": "Layer" }, title, hint, columns),
    async update(context) {
      const { run, range, selected } = context;
      /** @type {Panel[]} */
      const panels = selected.place ? (await source(context, selected.place)).panels : [];
      if (!dataChanged(selected.place, panels, range, run.rank, run.incidents, isDark())) return;
      title.replaceChildren(selected.place ? element("code", {}, layerTitle(selected.place.layer)) : "Layer");
      hint.textContent = panels.length ? "" : selected.place ? `Rank ${run.rank} has no such layer. ${HINT}` : HINT;
      if (shapeChanged(panels.map(({ kind, lines }) => [kind, chartedOps(lines)]))) rebuild(panels);
      for (const { panel, ops, plot } of charts) {
        const { traces, layout } = lineChart(ops.map((op) => [op, panels[panel].lines[op]]));
        await plot.draw(context, traces, { ...layout, height: 116, margin: { l: 50, r: 6, t: 4, b: 18 } });
      }
    },
  };
}

/**
 * The ops of each chart. Counts of NaN and Inf that stay at zero get none.
 * @param {Panel["lines"]} lines
 */
function chartedOps(lines) {
  const counts = COUNTS.filter((op) => lines[op]?.high.some(Boolean));
  const ops = [...Object.keys(lines).filter((op) => !COUNTS.includes(op)), ...counts];
  const groups = new Set(ops.map((op) => TOGETHER.find((group) => group.includes(op)) ?? [op]));
  return [...groups].map((group) => group.filter((op) => ops.includes(op)));
}

/**
 * @param {string[]} ops
 * @param {StepPlot} plot
 */
function figure(ops, plot) {
  const keys = ops.map((op, index) => element("span", { class: "key" }, element("i", { class: `line-${index}` }), op));
  return element("figure", {}, element("figcaption", { class: "keys" }, ...keys), plot.element);
}
