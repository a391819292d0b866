/** The chosen layer's statistics over steps, with those of its gradient, and the ways to go deeper. */

import { chartSource } from "./api.js";
import { element, keyed } from "./dom.js";
import { lineFigure } from "./figure.js";
import { kindTitle, layerTitle } from "./words.js";

/** @typedef {import("./api.js").Panel} Panel */

const COUNTS = ["nans", "infs"];
/** Statistics in one unit share a chart. */
const TOGETHER = [["max", "mean", "min"], COUNTS];
const HINT = "Click a cell to chart its layer here, or drag to zoom. By keyboard: Tab to the names, then ↑ and ↓.";

/**
 * @param {import("./selection.js").Selection} selection
 * @returns {import("./index.js").View}
 */
export function layerPreview(selection) {
  const source = chartSource("layer");
  const [title, where] = [element("code"), element("p", { class: "muted" })];
  const [hint, stack] = [element("p", { class: "empty" }), element("div")];
  const figures = keyed(stack, () => lineFigure(selection, 104));
  const onclick = () => selection.set({ view: "layer", jumps: selection.current.jumps + 1 });
  /** @type {string | null} */
  let dump = null;
  const inDumps = element(
    "button",
    { onclick: () => selection.set({ view: "dumps", dump, call: null }) },
    "Open in Dumps",
  );
  const buttons = element("div", { class: "toolbar" }, element("button", { onclick }, "Open in Layer"), inDumps);
  const top = element("div", { class: "preview-top" }, element("h2", {}, title), where, buttons);
  return {
    element: element("section", { class: "card figures", "aria-label": "Chosen layer" }, top, hint, stack),
    async update(context) {
      const { run, selected } = context;
      const { place, step } = selected;
      /** @type {Panel[]} */
      const panels = place ? (await source(context, place)).panels : [];
      top.hidden = !place;
      dump = run.incidents.first.find(({ call }) => call?.step === step && call.rank === run.rank)?.call?.dump ?? null;
      inDumps.hidden = !dump;
      title.textContent = layerTitle(place?.layer ?? "");
      where.textContent = `Rank ${run.rank}${step === null ? "" : `, step ${step}`}`;
      hint.textContent = panels.length ? "" : place ? `Rank ${run.rank} has no such layer. ${HINT}` : HINT;
      const charts = panels.flatMap(({ kind, lines }) =>
        chartedOps(lines).map((ops) => ({
          title: kindTitle(kind),
          series: ops.map((name) => ({ name, line: lines[name] })),
        })),
      );
      const parts = figures(charts.map((_, at) => `${at}`));
      await Promise.all(parts.map((part, at) => part.draw(context, charts[at])));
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
