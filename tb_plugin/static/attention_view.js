/** Entropy and max logit: by layer and head at one step, and by head over all steps. */

import { chartSource } from "./api.js";
import { cellGrid } from "./cell_grid.js";
import { searchBox } from "./controls.js";
import { changeDetector, element, keyed } from "./dom.js";
import { heatmapCells, recordAt } from "./heatmap_cells.js";
import { counted, layerTitle, reading, statisticTitle, whole } from "./words.js";

/**
 * @typedef {import("./api.js").Attention} Attention
 * @typedef {import("./index.js").Context} Context
 * @typedef {import("./selection.js").Selection} Selection
 */

/** @type {Record<string, string>} */
const MEANINGS = {
  entropy: "Near zero, a head looks at one key alone: it has collapsed.",
  max_logit: "Steady growth comes before a collapse or an overflow.",
  softmax_max: "Near one, a head looks at one key alone.",
};
/** Beyond this ratio of the limits, a linear scale would show only the largest values. */
const LOG_FROM = 100;
const HEAD_TICKS = 16;

/**
 * @param {Selection} selection
 * @returns {import("./index.js").View}
 */
export function attentionView(selection) {
  const [source, nextSource] = [chartSource("attention"), chartSource("attention")];
  /** @type {number[]} */
  let steps = [];
  /** @type {number | null} */
  let slidTo = null;
  const oninput = () => selection.set({ step: (slidTo = steps[slider.valueAsNumber]) });
  const slider = element("input", { type: "range", min: "0", "aria-label": "Sampled step", oninput });
  const sample = element("output");
  const search = searchBox("Filter attention layers", "Filter layers", (headSearch) => selection.set({ headSearch }));
  const toolbar = element("div", { class: "toolbar sampler" }, sample, slider, search.element);
  const [cards, nothing] = [element("div", { class: "attention" }), noAttention()];
  const panels = keyed(cards, (op) => attentionPanel(selection, op));
  return {
    element: element("div", { class: "column" }, nothing, toolbar, cards),
    async update(context) {
      const { headSearch } = context.selected;
      const step = context.selected.step === slidTo ? slidTo : shownStep(context);
      const asked = { search: headSearch, first: null, last: null };
      /** @type {Attention} */
      const before = await source(context, { ...asked, step });
      const next = before.steps?.find((one) => one > before.step) ?? Infinity;
      const isNextNearer = step !== null && next - step < step - before.step;
      /** @type {Attention} */
      const attention = isNextNearer ? await nextSource(context, { ...asked, step: next }) : before;
      toolbar.hidden = cards.hidden = !attention.kind;
      nothing.hidden = Boolean(attention.kind);
      if (!attention.kind) return;
      if (context.selected === selection.current) {
        steps = attention.steps;
        slider.max = `${steps.length - 1}`;
        slider.value = `${steps.indexOf(attention.step)}`;
      }
      sample.textContent = slider.ariaValueText = `Sample of step ${attention.step}`;
      search.show(headSearch);
      const parts = panels(attention.maps.map(({ op }) => op));
      await Promise.all(parts.map((part, at) => part.update(context, attention, attention.maps[at])));
    },
  };
}

/**
 * @param {Selection} selection
 * @param {string} op
 */
function attentionPanel(selection, op) {
  const source = chartSource("heatmap");
  const moved = changeDetector();
  /** @type {{kind: string, attention: Attention, heatmap: import("./api.js").Heatmap}} */
  let shown;
  const byHead = cellGrid({
    onPick(row, column = 0) {
      const { kind, attention } = shown;
      const layer = headLayer(attention.modules[row], attention.heads[column]);
      selection.set({ place: { kind, layer }, jumps: selection.current.jumps + 1 });
    },
  });
  const overTime = cellGrid({
    onZoom: (steps) => selection.set({ steps }),
    isZoomed: () => selection.isZoomed,
    onPick(row, column) {
      const { layer = "", step } = recordAt(shown.heatmap, row, column);
      selection.set({ place: { kind: shown.kind, layer }, step: step ?? selection.current.step });
    },
  });
  const heading = element("h2", {}, statisticTitle(op), " ", element("span", { class: "muted" }, MEANINGS[op] ?? ""));
  const parts = [heading, byHead.element, overTime.element];
  return {
    element: element("section", { class: "card", "aria-label": statisticTitle(op) }, ...parts),
    /**
     * @param {Context} context
     * @param {Attention} attention
     * @param {Attention["maps"][number]} map
     */
    async update(context, attention, map) {
      const [kind, search] = [attention.kind ?? "", context.selected.headSearch];
      const [low, high] = map.limits ?? [0, 0];
      const scale = op === "max_logit" && low > 0 && high > LOG_FROM * low ? "log" : "raw";
      // Of many layers, only the chosen one shows each of its heads.
      const opened = moduleOf(context.selected.place);
      const heatmap = await source(context, { kind, op, scale, search, depth: 0, opened });
      shown = { kind, attention, heatmap };
      await byHead.draw(headCells(context, attention, map, scale));
      await overTime.draw({ ...heatmapCells(context, heatmap, { kind, scale, search }), label: "Heads" });
      if (moved(context.selected.run, context.selected.jumps)) [byHead, overTime].forEach((grid) => grid.centre());
    },
  };
}

/**
 * A collapse has only just begun at its incident's step, and shows where it was found.
 * @param {Context} context
 */
function shownStep({ run, selected }) {
  const isChosen = (/** @type {import("./api.js").Incident} */ { step, rank, place }) =>
    step === selected.step && rank === run.rank && place?.kind.startsWith("attention");
  return run.incidents.first.find(isChosen)?.found_step ?? selected.step;
}

/** @param {import("./api.js").Place | null} place */
function moduleOf(place) {
  return place?.layer.replace(/:head\d+$/, "");
}

/**
 * @param {string} module
 * @param {number} head
 */
function headLayer(module, head) {
  return head < 0 ? module : `${module}:head${head}`;
}

/**
 * @param {Context} context
 * @param {Attention} attention
 * @param {Attention["maps"][number]} map
 * @param {"raw" | "log"} scale
 * @returns {import("./cell_grid.js").Cells}
 */
function headCells({ run, selected }, { modules, matched, heads, step }, { op, value, limits }, scale) {
  const level = scale === "log" ? Math.log10 : (/** @type {number} */ number) => number;
  const [low, high] = (limits ?? [0, 1]).map(level);
  const shade = (/** @type {number} */ cell) =>
    high > low ? Math.min(Math.max((level(cell) - low) / (high - low), 0), 1) : 0.5;
  const tickvals = [...heads.keys()].filter((at) => at % Math.ceil(heads.length / HEAD_TICKS) === 0);
  const ticktext = tickvals.map((at) => (heads[at] < 0 ? "all" : `${heads[at]}`));
  const layers =
    modules.length < matched ? `${whole(modules.length)} of ${counted(matched, "layer")}` : counted(matched, "layer");
  return {
    ...{ label: "Layers", rows: modules.map((module) => ({ text: layerTitle(module) })), value, limits, scale },
    chosen: modules.findIndex((module) => module === moduleOf(selected.place)),
    ...{ columns: { start: 0, width: 1, count: heads.length }, cursor: null, marks: [] },
    axis: { title: "head", range: [-0.5, heads.length - 0.5], tickvals, ticktext },
    shade: value.map((cells) => cells.map((cell) => (typeof cell === "number" ? shade(cell) : null))),
    describe(row, column) {
      const cell = value[row][column];
      const name = element("code", {}, layerTitle(headLayer(modules[row], heads[column])));
      return [name, element("div", {}, cell === null ? "not recorded" : `step ${step}: ${reading(op, cell)}`)];
    },
    note: `${layers} at step ${step}`,
    whyEmpty: `No layer has every word of “${selected.headSearch}” in its name. Shorten the filter.`,
    fileName: `attention-${op}-step${step}`,
    table: () => [
      ["layer", "head", "rank", "step", op],
      ...modules.flatMap((module, row) =>
        heads.map((head, at) => [module, head < 0 ? "" : head, run.rank, step, value[row][at]]),
      ),
    ],
  };
}

function noAttention() {
  return element(
    "div",
    { class: "notice", hidden: true },
    element("h2", {}, "No attention was recorded on this rank"),
    element("p", {}, "The monitor finds attention by itself, and samples it every feature_interval steps."),
    element("p", {}, "If this model has attention, the Overview lists what could not be recorded, and why."),
  );
}
