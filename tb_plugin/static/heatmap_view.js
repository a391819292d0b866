/** Layer by step, for one kind and statistic. */

import { chartSource } from "./api.js";
import { changeDetector, element, picker } from "./dom.js";
import { colouring, legend } from "./heatmap_colours.js";
import { layerList } from "./layer_list.js";
import { StepPlot } from "./plot.js";
import { colour, isDark } from "./theme.js";
import { timeline } from "./timeline.js";
import { kindTitle, layerTitle, number, stepRange } from "./words.js";

/**
 * @typedef {import("./api.js").Heatmap} Heatmap
 * @typedef {import("./index.js").Context} Context
 * @typedef {import("./selection.js").Selection} Selection
 */

/** @type {[string, string][]} */
const SCALES = [
  ["relative", "Relative to row median"],
  ["log", "Log of magnitude"],
  ["raw", "Raw"],
];
const ROW_HEIGHT = { least: 14, most: 26, total: 420 };

/**
 * @param {Selection} selection
 * @returns {import("./index.js").View}
 */
export function heatmapView(selection) {
  const source = chartSource("heatmap");
  const [changed, moved] = [changeDetector(), changeDetector()];
  /** @type {{heatmap: Heatmap, kind: string}} */
  let shown;

  const pick = (/** @type {string} */ layer) => selection.set({ place: { kind: shown.kind, layer } });
  const tooltip = element("div", { class: "tooltip", hidden: true });
  const plot = new StepPlot(selection, {
    plotly_click({ points: [{ pointIndex: [row, column] }] }) {
      const { rows, marks, step } = shown.heatmap;
      pick((marks.find((mark) => mark.row === row && mark.step === step[row][column]) ?? rows[row]).layer);
    },
    plotly_hover: ({ points, event }) => showTooltip(tooltip, shown.heatmap, points[0].pointIndex, event),
    plotly_unhover: () => (tooltip.hidden = true),
  });
  const controls = heatmapControls(selection);
  const header = timeline(selection);
  const layers = layerList(pick);
  const outline = element("div", { class: "outline" });
  const grid = element("div", { class: "grid" }, layers.element, plot.element, outline);
  const empty = element("p", { class: "empty" });
  const keys = element("span", { class: "keys" });
  const note = element("span", { class: "muted" });
  const scroller = element("div", { class: "scroller" }, header.element, grid, empty);
  const footer = element("div", { class: "legend" }, keys, note);
  const root = element("section", { class: "card heatmap", "aria-label": "Heatmap" });
  root.append(controls.element, scroller, footer, tooltip);

  /**
   * @param {Context} context
   * @param {Heatmap} heatmap
   */
  async function draw(context, heatmap) {
    const { rows, columns, marks } = heatmap;
    const { scale } = context.selected;
    empty.textContent = whyEmpty(context, heatmap);
    grid.hidden = !columns.count;
    keys.replaceChildren(...(grid.hidden ? [] : legend(heatmap, scale)));
    note.textContent = grid.hidden ? "" : describe(heatmap);
    if (grid.hidden) return;
    const { least, most, total } = ROW_HEIGHT;
    const rowHeight = Math.min(Math.max(Math.floor(total / rows.length), least), most);
    grid.style.setProperty("--row", `${rowHeight}px`);
    const cells = {
      ...{ type: "heatmap", showscale: false, hoverinfo: "none", ...colouring(heatmap, scale) },
      x: Array.from({ length: columns.count + 1 }, (_, edge) => columns.start + edge * columns.width - 0.5),
    };
    const rings = [["card", 5], ["error", 2.5]].map(([name, width]) => ({
      ...{ x: marks.map(({ step }) => step), y: marks.map(({ row }) => row), mode: "markers", hoverinfo: "skip" },
      marker: { size: 15, color: "rgba(0,0,0,0)", line: { color: colour(String(name)), width } },
    }));
    await plot.draw(context, [cells, ...rings], {
      ...{ height: rows.length * rowHeight, margin: { l: 0, r: 0, t: 0, b: 0 }, shapes: [] },
      ...{ xaxis: { visible: false }, yaxis: { visible: false, range: [rows.length - 0.5, -0.5] } },
    });
  }

  return {
    element: root,
    async update(context) {
      const { run, kind, op, scale, search, place, jumps } = context.selected;
      /** @type {[Heatmap, void]} */
      const [heatmap] = await Promise.all([source(context, { kind, op, scale, search }), header.update(context)]);
      const isNew = heatmap !== shown?.heatmap;
      shown = { heatmap, kind: kind ?? "" };
      const chosen =
        heatmap.marks.find(({ layer }) => layer === place?.layer)?.row ??
        heatmap.rows.findIndex(({ layer }) => layer === place?.layer);
      controls.show(context, heatmap);
      layers.show(heatmap, chosen);
      outline.hidden = chosen < 0;
      outline.style.setProperty("--index", String(chosen));
      if (changed(context.range, isDark()) || isNew) await draw(context, heatmap);
      if (moved(run, kind, search, jumps)) {
        scroller.scrollTop = chosen < 0 ? 0 : outline.offsetTop - (scroller.clientHeight - grid.offsetTop) / 2;
      }
    },
  };
}

/** @param {Selection} selection */
function heatmapControls(selection) {
  const kinds = picker("Kind", (kind) => selection.set({ kind, op: null }));
  const ops = picker("Statistic", (op) => selection.set({ op }));
  const scales = picker("Scale", (scale) => selection.set({ scale: /** @type {any} */ (scale) }));
  const search = element("input", {
    ...{ type: "search", placeholder: "Filter layers", "aria-label": "Filter layers" },
    ...{ maxlength: "200", oninput: () => selection.set({ search: search.value }) },
  });
  return {
    element: element("div", { class: "toolbar" }, kinds.element, ops.element, scales.element, search),
    /**
     * @param {Context} context
     * @param {Heatmap} heatmap
     */
    show({ run, selected }, heatmap) {
      if (selected !== selection.current) return; // it would undo what the user has just picked or typed
      kinds.show(run.kinds.map((kind) => [kind, kindTitle(kind)]), selected.kind ?? "");
      ops.show(heatmap.ops.map((op) => [op, op]), heatmap.op);
      scales.show(SCALES, selected.scale);
      search.value = selected.search;
    },
  };
}

/**
 * @param {HTMLElement} tooltip
 * @param {Heatmap} heatmap
 * @param {[number, number]} cell
 * @param {MouseEvent} pointer
 */
function showTooltip(tooltip, { rows, value, step, op }, [row, column], { clientX, clientY }) {
  const { layer, folded } = rows[row];
  const cell = value[row][column];
  const reading = typeof cell === "number" ? `${op} ${number(cell, 6)}` : cell;
  tooltip.replaceChildren(
    element("code", {}, layerTitle(layer) + (folded ? ` or one of ${folded} beside it` : "")),
    element("div", {}, cell === null ? "not recorded" : `step ${step[row][column]}: ${reading}`),
  );
  tooltip.hidden = false;
  tooltip.style.left = `${Math.min(clientX + 14, innerWidth - tooltip.offsetWidth - 8)}px`;
  tooltip.style.top = `${clientY - tooltip.offsetHeight - 10}px`;
}

/** @param {Heatmap} heatmap */
function describe({ rows, matched, total, columns }) {
  return [
    matched < total ? `${matched} of ${total} rows` : `${total} ${total === 1 ? "row" : "rows"}`,
    rows.length < matched && `folded into ${rows.length}; filter to see each`,
    columns.width > 1 && `a cell shows the extreme of ${columns.width} steps`,
    "drag to zoom",
  ]
    .filter(Boolean)
    .join(" · ");
}

/**
 * @param {Context} context
 * @param {Heatmap} heatmap
 */
function whyEmpty({ run, selected }, { total, matched, columns, op }) {
  if (columns.count) return "";
  if (!total) return `Rank ${run.rank} has no rows of this kind. Pick another rank or kind.`;
  if (!matched) return `No layer has every word of “${selected.search}” in its name. Shorten the filter.`;
  if (selected.steps) return `Nothing of this kind was recorded in ${stepRange(...selected.steps)}. Reset the zoom.`;
  return `These layers have no ${op}. Pick another statistic.`;
}
