/** The loss and the gradient norm, lined up with the heatmap's columns. */

import { chartSource } from "./api.js";
import { element } from "./dom.js";
import { downloadButton } from "./download.js";
import { lineChart, lineRows } from "./line_chart.js";
import { overSteps, stepPlot } from "./step_axis.js";
import { statisticTitle } from "./words.js";

const AXIS_WIDTH = 56;

/**
 * @param {import("./selection.js").Selection} selection
 * @returns {import("./index.js").View}
 */
export function timeline(selection) {
  const source = chartSource("timeline");
  /** @type {Record<string, import("./api.js").Line>} */
  let lines = {};
  const strips = ["loss", "grad_norm"].map((name) => {
    const plot = stepPlot(selection);
    // The chart reaches into the column of names, so that its plotting area starts where the heatmap's does.
    plot.element.style.marginLeft = `${-AXIS_WIDTH}px`;
    const download = downloadButton(name, name, () => lineRows([{ name, line: lines[name] }]));
    const label = element("span", {}, download, statisticTitle(name));
    return { name, plot, row: element("div", { class: "strip", hidden: true }, label, plot.element) };
  });
  return {
    element: element("div", { class: "timeline" }, ...strips.map(({ row }) => row)),
    async update(context) {
      lines = await source(context, { derived: 1 });
      const { xaxis, shapes } = overSteps(context);
      for (const { name, plot, row } of strips) {
        row.hidden = !lines[name];
        if (row.hidden) continue;
        const { traces, layout } = lineChart([{ name, line: lines[name] }]);
        const size = { height: 58, margin: { l: AXIS_WIDTH, r: 0, t: 8, b: 6 } };
        await plot.draw(traces, {
          ...layout,
          ...size,
          yaxis: { ...layout.yaxis, nticks: 4 },
          shapes,
          xaxis: { ...xaxis, showticklabels: false },
        });
      }
    },
  };
}
