/** The axis of steps that all charts share: a drag on one zooms them all, and a click chooses the step. */

import { Plot } from "./plot.js";
import { colour } from "./theme.js";

/**
 * @typedef {import("./api.js").Range} Range
 * @typedef {import("./index.js").Context} Context
 */

/**
 * With a margin, so that a mark on the last step is whole.
 * @param {Range} steps
 * @returns {Range}
 */
export function stepSpan([first, last]) {
  const margin = 0.5 + 0.015 * (last - first);
  return [first - margin, last + margin];
}

/** @param {Range} range */
export function stepAxis(range) {
  const wholeNumbers = range[1] - range[0] < 8 ? { dtick: 1 } : {};
  return { ...wholeNumbers, range, tickformat: "d", tickangle: 0 };
}

/**
 * Of the columns of a heatmap. What is sampled now and then keeps its colour until the next sample.
 * @param {import("./api.js").Bins} columns
 * @param {number} [heldUntil] The last step of the last column.
 */
export function edges({ start, width, count }, heldUntil) {
  const lefts = Array.from({ length: count }, (_, column) => start + column * width - 0.5);
  return [
    ...lefts,
    heldUntil === undefined ? start + count * width - 0.5 : Math.max(heldUntil + 0.5, lefts[count - 1] + 1),
  ];
}

/**
 * @param {number} x
 * @param {string} tone The name of a colour.
 * @param {string} [dash]
 */
export function upright(x, tone, dash = "solid") {
  return { type: "line", x0: x, x1: x, yref: "paper", y0: 0, y1: 1, line: { color: colour(tone), width: 1, dash } };
}

/**
 * The part of a layout that shows the steps, with a dotted line for each incident and a solid one for the chosen step.
 * @param {Context} context
 */
export function overSteps({ range, run, selected }) {
  const incidents = run.incidents.first.filter(({ rank }) => rank === run.rank);
  const shapes = incidents.map(({ step, severity }) => upright(step, severity, "dot"));
  if (selected.step !== null && !incidents.some(({ step }) => step === selected.step)) {
    shapes.push(upright(selected.step, "muted"));
  }
  return { xaxis: stepAxis(range), shapes };
}

/**
 * @param {import("./selection.js").Selection} selection
 * @param {import("./plot.js").Listeners} [listeners]
 */
export function stepPlot(selection, listeners = {}) {
  return new Plot({
    onZoom: (steps) => selection.set({ steps }),
    isZoomed: () => selection.isZoomed,
    onClick: ({ x }) => selection.set({ step: Math.max(Math.round(x), 0) }),
    ...listeners,
  });
}
