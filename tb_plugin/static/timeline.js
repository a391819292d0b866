/** The loss and the gradient norm, and under them the step axis, all lined up with the heatmap's columns. */

import { chartSource } from "./api.js";
import { changeDetector, element } from "./dom.js";
import { lineChart } from "./line_chart.js";
import { StepPlot } from "./plot.js";
import { isDark } from "./theme.js";

const AXIS_WIDTH = 56;

/**
 * @param {import("./selection.js").Selection} selection
 * @returns {import("./index.js").View}
 */
export function timeline(selection) {
  const source = chartSource("timeline");
  const changed = changeDetector();
  const strip = (/** @type {string} */ name) => {
    const plot = new StepPlot(selection);
    // The chart reaches into the column of names, so that its plotting area starts where the heatmap's does.
    plot.element.style.marginLeft = `${-AXIS_WIDTH}px`;
    return { name, plot, row: element("div", { class: "strip" }, element("span", {}, name), plot.element) };
  };
  const strips = ["loss", "grad_norm"].map(strip);
  const axis = strip("step");
  return {
    element: element("div", { class: "timeline" }, ...strips.map(({ row }) => row), axis.row),
    async update(context) {
      /** @type {Record<string, import("./api.js").Line>} */
      const lines = await source(context);
      if (!changed(lines, context.range, context.run.rank, context.run.incidents, isDark())) return;
      for (const { name, plot, row } of strips) {
        row.hidden = !lines[name];
        if (row.hidden) continue;
        const { traces, layout } = lineChart([[name, lines[name]]]);
        const margin = { l: AXIS_WIDTH, r: 0, t: 5, b: 5 };
        await plot.draw(context, traces, { ...layout, height: 58, margin, xaxis: { showticklabels: false } });
      }
      await axis.plot.draw(context, [], {
        ...{ height: 26, margin: { l: AXIS_WIDTH, r: 0, t: 0, b: 16 } },
        ...{ xaxis: { showgrid: false, ticks: "inside", fixedrange: true }, yaxis: { visible: false } },
      });
    },
  };
}
