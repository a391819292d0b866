/** The small pieces that the views of a dump share. */

import { element } from "./dom.js";
import { number } from "./words.js";

/** @typedef {import("./dump_api.js").Statistics} Statistics */

export const DIRECTIONS = {
  forward: "forward",
  backward: "backward",
  parameters_grad: "weight gradients",
  debug: "saved",
  "": "",
};
export const STATISTICS = /** @type {const} */ (["min", "max", "mean", "norm"]);
const MARKS = { NaN: "nan", Inf: "inf", "-Inf": "minus-inf" };

/**
 * @param {import("./dump_api.js").Figure | string | undefined} value
 * @param {number} [digits]
 */
export function figure(value, digits = 4) {
  if (typeof value !== "number") return value ?? "";
  return Number.isInteger(value) && Math.abs(value) < 1e6 ? String(value) : number(value, digits);
}

/** @param {Statistics} tensor */
export function typeOf({ dtype, shape }) {
  return `${dtype}[${shape.join(", ")}]`;
}

/**
 * The word in the colour that it has in the heatmap.
 * @param {string | null} word
 * @param {string} [text]
 */
export function mark(word, text = word ?? "") {
  const style = word && Object.hasOwn(MARKS, word) && MARKS[/** @type {keyof MARKS} */ (word)];
  return style ? element("span", { class: `mark-${style}` }, text) : "";
}

/**
 * The line of code, which is what the user came for.
 * @param {string | null} source As `file:line`.
 * @param {string} code
 */
export function sourceLine(source, code) {
  if (!source) return "";
  const nameAt = Math.max(source.lastIndexOf("/"), source.lastIndexOf("\\")) + 1;
  const place = element("span", { class: "place" }, source.slice(0, nameAt), element("b", {}, source.slice(nameAt)));
  return element("div", { class: "source-line" }, place, code ? element("code", {}, code) : "");
}

/**
 * @param {string} label
 * @param {string[]} headings
 * @param {HTMLElement[]} rows
 */
export function table(label, headings, rows) {
  const head = element("tr", {}, ...headings.map((text) => element("th", { scope: "col" }, text)));
  const content = element("table", { "aria-label": label }, element("thead", {}, head), element("tbody", {}, ...rows));
  return element("div", { class: "dump-table" }, content);
}

/**
 * @param {string} title
 * @param {(Node | string)[]} tools
 */
export function heading(title, ...tools) {
  return element("div", { class: "dump-heading" }, element("h3", {}, title), ...tools);
}

/** What both views say while there is nothing to show. */
export function noDumps() {
  const code = `from monitor import PrecisionDebugger

debugger = PrecisionDebugger(task="statistics", level="mix", dump_path="<log directory>/dump")
debugger.start(model)
...  # one step
debugger.stop()
debugger.step()`;
  return element(
    "div",
    { class: "notice" },
    element("h2", {}, "No dumps in the log directory"),
    element(
      "p",
      {},
      "A dump records every call of a step. The monitor makes one when it replays a NaN. To make your own:",
    ),
    element("pre", {}, code),
  );
}
