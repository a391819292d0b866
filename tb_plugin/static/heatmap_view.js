/** One statistic by layer and step, by rank and step, or by layer and rank; beside it, the chosen layer. */

import { chartSource } from "./api.js";
import { cellGrid } from "./cell_grid.js";
import { changeDetector, element } from "./dom.js";
import { heatmapCells, recordAt } from "./heatmap_cells.js";
import { heatmapControls } from "./heatmap_controls.js";
import { layerPreview } from "./layer_preview.js";
import { stepSpan } from "./step_axis.js";
import { timeline } from "./timeline.js";

/**
 * @param {import("./selection.js").Selection} selection
 * @returns {import("./index.js").View}
 */
export function heatmapView(selection) {
  const source = chartSource("heatmap");
  const moved = changeDetector();
  /** @type {{heatmap: import("./api.js").Heatmap, kind: string}} */
  let shown;
  const [controls, strips, preview] = [heatmapControls(selection), timeline(selection), layerPreview(selection)];
  const grid = cellGrid(
    { onPick, onZoom, isZoomed: () => selection.isZoomed, onFold: (...fold) => selection.set(folding(...fold)) },
    strips.element,
  );
  const card = element("section", { class: "card heatmap", "aria-label": "Heatmap" }, grid.element);
  const charts = element("div", { class: "beside" }, card, preview.element);
  const nothing = element("p", { class: "empty" });

  /**
   * A cell of a folded module opens it too.
   * @param {number} row
   * @param {number} [column]
   */
  function onPick(row, column) {
    const { heatmap, kind } = shown;
    const { layer, rank, step } = recordAt(heatmap, row, column);
    const { module } = heatmap.rows[row];
    const { current } = selection;
    selection.set({
      ...{ place: layer === undefined ? current.place : { kind, layer }, rank: rank ?? current.rank },
      ...{ step: step ?? current.step, call: null },
      ...(module && column !== undefined ? folding(module, true) : {}),
    });
  }

  /** @param {[number, number] | null} range */
  function onZoom(range) {
    const { axes, ranks = [] } = shown.heatmap;
    const rank = (/** @type {number} */ index) => ranks[Math.min(index, ranks.length - 1)];
    selection.set(axes === "layer-rank" ? { ranks: range && [rank(range[0]), rank(range[1])] } : { steps: range });
  }

  /**
   * @param {string} module
   * @param {boolean} isOpen
   */
  function folding(module, isOpen) {
    const [opened, closed] = [selection.current.opened, selection.current.closed].map((modules) =>
      modules.filter((one) => one !== module),
    );
    return isOpen ? { opened: [...opened, module], closed } : { opened, closed: [...closed, module] };
  }

  return {
    element: element("div", { class: "column" }, controls.element, charts, nothing),
    async update(context) {
      const { run, kind, op, scale, axes, search, depth, opened, closed, jumps } = context.selected;
      controls.element.hidden = charts.hidden = kind === null;
      nothing.textContent = kind === null ? "This run has no rows yet. This page fills in as soon as it has." : "";
      if (kind === null) return;
      const heatmap = await source(context, {
        kind,
        op,
        scale,
        axes,
        search,
        depth,
        opened,
        closed,
        ...narrowing(context),
      });
      shown = { heatmap, kind };
      context = fitted(context, heatmap);
      controls.show(context, heatmap);
      strips.element.hidden = axes === "layer-rank";
      await grid.draw(heatmapCells(context, heatmap, { kind, scale, search }));
      if (!strips.element.hidden) await strips.update(context);
      if (moved(run, kind, axes, search, depth, jumps)) grid.centre();
      await preview.update(context);
    },
  };
}

/**
 * An exported slice has the loss of the whole run, and its layers for a few steps only.
 * @param {import("./index.js").Context} context
 * @param {import("./api.js").Heatmap} heatmap
 */
function fitted(context, { axes, columns: { start, width, count }, is_sampled }) {
  const isSliver = count > 0 && width * count < (context.range[1] - context.range[0]) / 3;
  if (context.selected.steps || axes === "layer-rank" || is_sampled || !isSliver) return context;
  return { ...context, range: stepSpan([start, start + width * count - 1]) };
}

/**
 * The parameters that only an axis of ranks has.
 * @param {import("./index.js").Context} context
 */
function narrowing({ selected: { axes, ranks, only, place, kind, step } }) {
  if (axes === "layer-step") return {};
  const chosen = axes === "layer-rank" ? { step } : { layer: place?.kind === kind ? place?.layer : null };
  // The chosen rank plays no part, and a change of it should cost no request.
  return { rank: null, first_rank: ranks?.[0], last_rank: ranks?.[1], ...(only ? chosen : {}) };
}
