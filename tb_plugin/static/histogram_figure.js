/** A tensor's histograms over the steps: each column is one histogram, and a darker cell holds more of its values. */

import { MARGIN, figure } from "./figure.js";
import { edges, overSteps, stepPlot } from "./step_axis.js";
import { colour } from "./theme.js";
import { number } from "./words.js";

/** @typedef {import("./api.js").Histograms} Histograms */

/** The colours span so many powers of ten of the share, so that a few outliers show. */
const DECADES = 4;
const TICKS = 5;

/**
 * @param {import("./selection.js").Selection} selection
 * @param {number} height
 */
export function histogramFigure(selection, height) {
  const plot = stepPlot(selection, { onClick: ({ customdata: [step] }) => selection.set({ step }) });
  const { caption, ...part } = figure(plot);
  return {
    ...part,
    /**
     * @param {import("./index.js").Context} context
     * @param {string} name
     * @param {Histograms} histograms
     */
    draw(context, name, histograms) {
      const { columns, step, edges: bounds, counts, damaged } = histograms;
      /** @type {[string, string][]} */
      const keys = [
        ["density", "share of values"],
        ["", "▾ sample, held until the next"],
      ];
      if (damaged.length) keys.push(["", `damaged at step ${damaged.join(", ")}`]);
      caption({ title: "Histograms", keys, fileName: `${name}-histograms`, rows: () => histogramRows(histograms) });
      let last = 0;
      const sources = step.map((one, column) => (one === null ? last : (last = column)));
      const totals = step.map((_, column) => counts.reduce((sum, band) => sum + band[column], 0));
      const shares = counts.map((band) => sources.map((column) => band[column] / totals[column] || 0));
      const cells = {
        ...{ type: "heatmap", showscale: false, hoverongaps: false, zmin: -DECADES, zmax: 0 },
        x: edges(columns, context.run.steps?.[1]),
        y: bounds.map((_, edge) => edge),
        z: shares.map((band) => band.map((share) => (share ? Math.max(Math.log10(share), -DECADES) : null))),
        colorscale: colour("density")
          .split(/,\s*/)
          .map((color, at, all) => [at / (all.length - 1), color]),
        customdata: shares.map((band, at) =>
          band.map((share, column) => [step[sources[column]], bounds[at], bounds[at + 1], 100 * share]),
        ),
        hovertemplate:
          "step %{customdata[0]}: %{customdata[3]:.3~g}% from %{customdata[1]:.3~g} to %{customdata[2]:.3~g}" +
          "<extra></extra>",
      };
      const sampled = step.filter((one) => one !== null);
      const samples = {
        ...{
          x: sampled,
          y: sampled.map(() => bounds.length - 1),
          mode: "markers",
          hoverinfo: "skip",
          cliponaxis: false,
        },
        marker: { symbol: "triangle-down", size: 6, color: colour("text") },
      };
      const steps = overSteps(context);
      const yaxis = { ...ticks(bounds), range: [0, bounds.length - 1], showgrid: false };
      return plot.draw([cells, samples], {
        ...steps,
        xaxis: { ...steps.xaxis, showgrid: false },
        yaxis,
        height,
        margin: MARGIN,
      });
    },
  };
}

/**
 * Evenly spaced, with one on the band around zero.
 * @param {number[]} edges
 */
function ticks(edges) {
  const stride = Math.ceil(edges.length / TICKS);
  const zero = Math.max(edges.findIndex((edge) => edge > 0) - 1, 0);
  const distance = (/** @type {number} */ at) => (at > zero ? at - zero - 1 : zero - at);
  const chosen = edges.flatMap((_, at) => (distance(at) && distance(at) % stride === 0 ? [at] : []));
  return { tickvals: [zero + 0.5, ...chosen], ticktext: ["0", ...chosen.map((at) => number(edges[at], 2))] };
}

/** @param {Histograms} histograms */
function histogramRows({ step, edges, counts }) {
  const rows = step.flatMap((one, column) =>
    counts.flatMap((band, at) => (band[column] ? [[one, edges[at], edges[at + 1], band[column]]] : [])),
  );
  return [["step", "from", "to", "count"], ...rows];
}
