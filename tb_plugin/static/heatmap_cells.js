/** Reads the answer of the `heatmap` route: what each cell stands for, and all that the grid needs to draw it. */

import { element } from "./dom.js";
import { stepAxis } from "./step_axis.js";
import { counted, layerTitle, reading, stepRange, whole } from "./words.js";

/**
 * @typedef {import("./api.js").Heatmap} Heatmap
 * @typedef {import("./index.js").Context} Context
 * @typedef {import("./cell_grid.js").Cells} Cells
 */

const RANK_TICKS = 16;

/**
 * The record that a cell shows. Without a column, or where it has none, what its row stands for.
 * @param {Heatmap} heatmap
 * @param {number} row
 * @param {number} [column]
 */
export function recordAt({ rows, value, step, layer, layers, rank }, row, column = -1) {
  const only = layers?.length === 1 ? layers[0] : undefined;
  return {
    layer: layers?.[layer?.[row][column] ?? -1] ?? rows[row].layer ?? only,
    rank: rank?.[row][column] ?? rows[row].rank,
    step: step[row][column] ?? undefined,
    value: value[row][column] ?? null,
  };
}

/**
 * @param {Context} context
 * @param {Heatmap} heatmap
 * @param {{kind: string, scale: Cells["scale"], search: string}} asked
 * @returns {Cells}
 */
export function heatmapCells(context, heatmap, { kind, scale, search }) {
  const { axes, op, columns, value, shade, limits, anomalies, ranks = [] } = heatmap;
  const { selected, range, run } = context;
  const overRanks = axes === "layer-rank";
  const marks = anomalies.map((one) => ({ ...one, x: overRanks ? ranks.indexOf(one.rank ?? -1) : one.step }));
  const marked = new Set(marks.filter(({ began }) => began).map(({ row }) => row));
  const isStepMarked = marks.some(({ x }) => x === selected.step);
  return {
    ...{ columns, value, shade, limits, scale, marks },
    label: axes === "rank-step" ? "Ranks" : "Layers",
    rows: heatmap.rows.map((row, at) => ({ ...row, layer: null, text: rowText(row), isMarked: marked.has(at) })),
    chosen: chosenRow(heatmap, selected.place?.layer, run.rank),
    axis: overRanks ? rankAxis(ranks) : { title: "step", ...stepAxis(range) },
    heldUntil: heatmap.is_sampled && !overRanks ? run.all_steps?.[1] : undefined,
    cursor: overRanks || isStepMarked ? null : selected.step,
    describe(row, column) {
      const { layer, rank, step, value } = recordAt(heatmap, row, column);
      const where = [rank === undefined ? "" : `rank ${rank}`, `step ${step}`].filter(Boolean).join(", ");
      const here = marks.filter(
        (mark) => mark.row === row && Math.floor((mark.x - columns.start) / columns.width) === column,
      );
      return [
        element("code", {}, layer === undefined ? rowText(heatmap.rows[row]) : layerTitle(layer)),
        element("div", {}, value === null ? "not recorded" : `${where}: ${reading(op, value)}`),
        ...here.slice(0, 3).map(({ text }) => element("div", { class: "anomaly" }, text)),
      ];
    },
    note: note(heatmap, kind === "attention_head" ? "head" : "layer"),
    whyEmpty: whyEmpty(context, heatmap, search),
    fileName: `${kind}-${op}-${axes}`,
    table() {
      const records = value.flatMap((cells, row) => cells.map((_, column) => recordAt(heatmap, row, column)));
      const lines = records
        .filter(({ value }) => value !== null)
        .map((one) => [one.layer, one.rank ?? run.rank, one.step, one.value]);
      // What is sampled now and then fills several cells.
      return [["layer", "rank", "step", op], ...new Map(lines.map((line) => [line.join(), line])).values()];
    },
  };
}

/** @param {import("./api.js").HeatmapRow} row */
function rowText({ layer, rank, module, folded }) {
  if (module) return `${module} (${whole(folded + 1)})`;
  return (layer === undefined ? `rank ${rank}` : layerTitle(layer)) + (folded ? ` (+${folded})` : "");
}

/**
 * @param {Heatmap} heatmap
 * @param {string | undefined} layer
 * @param {number} rank
 */
function chosenRow({ axes, rows, anomalies, ranks = [], layers, layer: cellLayers }, layer, rank) {
  if (axes === "rank-step") return ranks.includes(rank) ? Math.floor(ranks.indexOf(rank) / (rows[0].folded + 1)) : -1;
  if (layer === undefined) return -1;
  const isInside = (/** @type {string} */ module) =>
    layer.startsWith(module) && /^($|[.:])/.test(layer.slice(module.length));
  const own = rows.findIndex((row) => (row.module ? isInside(row.module) : row.layer === layer));
  if (own >= 0) return own;
  const index = layers?.indexOf(layer) ?? -1;
  return (
    anomalies.find((one) => one.layer === layer)?.row ?? cellLayers?.findIndex((cells) => cells.includes(index)) ?? -1
  );
}

/**
 * @param {number[]} ranks
 * @returns {Cells["axis"]}
 */
function rankAxis(ranks) {
  const stride = 2 ** Math.max(Math.ceil(Math.log2(ranks.length / RANK_TICKS)), 0);
  const tickvals = [...ranks.keys()].filter((at) => at % stride === 0);
  return { title: "rank", range: [-0.5, ranks.length - 0.5], tickvals, ticktext: tickvals.map((at) => `${ranks[at]}`) };
}

/**
 * @param {Heatmap} heatmap
 * @param {string} noun
 */
function note({ axes, rows, matched, total, columns, at_step }, noun) {
  const layers = matched < total ? `${whole(matched)} of ${counted(total, noun)}` : counted(total, noun);
  const gathered = [
    columns.width > 1 && counted(columns.width, axes === "layer-rank" ? "rank" : "step"),
    axes === "layer-rank" && at_step === null && "the steps in the zoom",
    axes === "rank-step" && matched > 1 && "them all",
  ].filter(Boolean);
  return [
    axes !== "rank-step" && rows.length < matched ? `${layers} in ${counted(rows.length, "row")}` : layers,
    typeof at_step === "number" && `at step ${at_step}`,
    gathered.length && `a cell is the extreme of ${gathered.join(" and ")}`,
  ]
    .filter(Boolean)
    .join(" · ");
}

/**
 * @param {Context} context
 * @param {Heatmap} heatmap
 * @param {string} search
 */
function whyEmpty({ run, selected }, { axes, total, matched, op, ranks }, search) {
  if (ranks && !ranks.length) return "No rank lies in the zoom. Reset it.";
  if (!total && axes === "layer-step") return `Rank ${run.rank} has no rows of this kind. Pick another rank or kind.`;
  if (!total) return "These ranks have no such layer of this kind. Pick another layer or kind.";
  if (!matched) return `No layer has every word of “${search}” in its name. Shorten the filter.`;
  if (selected.steps) return `Nothing of this kind was recorded in ${stepRange(...selected.steps)}. Reset the zoom.`;
  return `These layers have no ${op}. Pick another statistic.`;
}
