/** The heatmap's colours, and the legend that explains them. */

import { element } from "./dom.js";
import { key } from "./figure.js";
import { SPECIAL_COLOURS, colour, ramp } from "./theme.js";
import { number } from "./words.js";

/**
 * @typedef {import("./cell_grid.js").Cells} Cells
 * @typedef {import("./selection.js").Selected["scale"]} Scale
 */

const SPECIALS = Object.entries(SPECIAL_COLOURS);

/**
 * One trace draws everything: z from 0 to 1 is the scale, and each special value has a flat band above it.
 * @param {Cells} cells
 */
export function colouring({ value, shade, scale, limits }) {
  if (limits && limits[0] === limits[1]) shade = shade.map((cells) => cells.map((cell) => (cell === null ? null : 0)));
  const zmax = SPECIALS.length + 1.5;
  const zOf = Object.fromEntries(SPECIALS.map(([name], index) => [name, index + 2]));
  const stops = [
    ...ramp(scale).map((color, index, all) => ({ z: index / (all.length - 1), color })),
    ...SPECIALS.flatMap(([name, property]) => [-0.5, 0.5].map((d) => ({ z: zOf[name] + d, color: colour(property) }))),
  ];
  return {
    z: value.map((cells, row) => cells.map((cell, column) => shade[row][column] ?? (cell === null ? null : zOf[cell]))),
    ...{ zmin: 0, zmax, colorscale: stops.map(({ z, color }) => [z / zmax, color]) },
  };
}

/** @param {Cells} cells */
export function legend({ limits, marks, value, scale }) {
  const has = (/** @type {unknown} */ wanted) => value.some((cells) => cells.some((cell) => cell === wanted));
  return [
    limits ? scaleKey(limits, scale) : "",
    key("nan", "NaN"),
    key("inf", "Inf"),
    has("-Inf") ? key("minus-inf", "−Inf only, as in a mask") : "",
    scale !== "raw" && has(0) ? key("zero", "zero") : "",
    has(null) ? key("blank", "not recorded") : "",
    marks.some(({ began }) => began) ? key("mark", "incident began") : "",
    marks.some(({ began }) => !began) ? key("effect", "its effect") : "",
  ].flatMap((entry) => (typeof entry === "string" ? [] : entry));
}

/**
 * @param {[number, number]} limits
 * @param {Scale} scale
 */
function scaleKey([low, high], scale) {
  if (low === high) return key("lowest", `all ${number(low, 3)}`);
  const bar = element("i", { class: "ramp" });
  bar.style.background = `linear-gradient(to right, ${ramp(scale).join(", ")})`;
  const [left, right] =
    scale === "relative" ? [`÷${number(high, 2)}`, `×${number(high, 2)}`] : [number(low, 3), number(high, 3)];
  return element("span", { class: "key" }, left, bar, right);
}
