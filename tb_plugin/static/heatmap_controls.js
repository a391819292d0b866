/** What the heatmap shows, and how. */

import { checkBox, numberBox, picker, plainOptions, searchBox } from "./controls.js";
import { element } from "./dom.js";
import { kindTitle } from "./words.js";

/** @type {[string, string][]} */
const AXES = [
  ["layer-step", "Layer by step"],
  ["rank-step", "Rank by step"],
  ["layer-rank", "Layer by rank"],
];
/** @type {[string, string][]} */
const SCALES = [
  ["relative", "Relative to own median"],
  ["log", "Log of magnitude"],
  ["raw", "Raw"],
];
/** Deeper than any module. */
const UNFOLDED = 99;
/** Fewer are all in sight. */
const MANY_RANKS = 32;

/** @param {import("./selection.js").Selection} selection */
export function heatmapControls(selection) {
  /** @type {import("./api.js").Range} */
  let ranks = [0, 0];
  let highest = 0;
  const zoomFrom = (/** @type {number} */ from) =>
    selection.set({ ranks: [from, from <= ranks[1] ? ranks[1] : Math.max(from, highest)] });
  const zoomTo = (/** @type {number} */ to) => selection.set({ ranks: [to >= ranks[0] ? ranks[0] : 0, to] });
  const axes = picker("Axes", (axes) => selection.set({ axes: /** @type {any} */ (axes) }), { isLabelShown: false });
  const kinds = picker("Kind", (kind) => selection.set({ kind, op: null }));
  const ops = picker("Statistic", (op) => selection.set({ op, statistic: null }));
  const scales = picker("Scale", (scale) => selection.set({ scale: /** @type {any} */ (scale) }));
  const folds = picker("Fold", (depth) => selection.set({ depth: Number(depth), opened: [], closed: [] }));
  const search = searchBox("Filter layers", "Filter layers", (search) => selection.set({ search }));
  const onlyLayer = checkBox("Only the chosen layer", (only) => selection.set({ only }));
  const onlyStep = checkBox("Only the chosen step", (only) => selection.set({ only }));
  const first = numberBox("Ranks", (value) => zoomFrom(value ?? 0), "Ranks from");
  const last = numberBox("to", (value) => zoomTo(value ?? highest), "Ranks to");
  const parts = [axes, kinds, ops, scales, folds, first, last, onlyLayer, onlyStep, search];
  return {
    element: element("div", { class: "toolbar" }, ...parts.map((part) => part.element)),
    /**
     * @param {import("./index.js").Context} context
     * @param {import("./api.js").Heatmap} heatmap
     */
    show({ runs, run, selected }, heatmap) {
      if (selected !== selection.current) return; // it would undo what the user has just picked or typed
      const all = runs.find(({ id }) => id === selected.run)?.ranks ?? [0];
      axes.show(AXES, selected.axes);
      kinds.show(
        run.kinds.map((kind) => [kind, kindTitle(kind)]),
        selected.kind ?? "",
      );
      ops.show(plainOptions(heatmap.ops), heatmap.op);
      scales.show(SCALES, selected.scale);
      const depths = Array.from({ length: heatmap.deepest }, (_, at) => [`${at + 1}`, `At depth ${at + 1}`]);
      const options = /** @type {[string, string][]} */ ([["0", "As needed"], ...depths, [`${UNFOLDED}`, "Nothing"]]);
      folds.show(options, `${selected.depth > heatmap.deepest ? UNFOLDED : selected.depth}`);
      folds.element.hidden = !heatmap.deepest;
      search.show(selected.search);
      highest = all[all.length - 1];
      ranks = selected.ranks ?? [all[0], highest];
      first.show(selected.ranks?.[0] ?? null, ranks[0]);
      last.show(selected.ranks?.[1] ?? null, ranks[1]);
      first.element.hidden = last.element.hidden = selected.axes === "layer-step" || all.length < MANY_RANKS;
      onlyLayer.element.hidden = selected.axes !== "rank-step";
      onlyStep.element.hidden = selected.axes !== "layer-rank";
      onlyLayer.input.disabled = selected.place?.kind !== selected.kind;
      onlyStep.input.disabled = selected.step === null;
      for (const { input } of [onlyLayer, onlyStep]) input.checked = selected.only && !input.disabled;
    },
  };
}
