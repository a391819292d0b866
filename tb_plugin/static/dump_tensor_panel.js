/** A stored tensor: its histogram, and a slice of its values along the last two axes. */

import { get } from "./api.js";
import { picker } from "./controls.js";
import { changeDetector, element } from "./dom.js";
import { downloadButton } from "./download.js";
import { figure, heading, mark } from "./dump_parts.js";
import { Plot } from "./plot.js";
import { colour, isDark } from "./theme.js";
import { counted, whole } from "./words.js";

/**
 * @typedef {import("./dump_api.js").StoredTensor} StoredTensor
 * @typedef {import("./dump_api.js").Part & {call: string, slot: string}} Wanted
 */

/** @type {[string, string][]} */
const BINS = [
  ["value", "by value"],
  ["magnitude", "by magnitude"],
];
/** Beyond this ratio of counts, a linear axis would hide the outliers. */
const LOG_FROM = 300;

export function tensorPanel() {
  /** @type {Wanted | null} */
  let wanted = null;
  /** @type {StoredTensor | null} */
  let shown = null;
  let [bins, asked] = ["value", 0];
  const plot = new Plot();
  const themeChanged = changeDetector();
  const binPicker = picker("Bins", (value) => ((bins = value), drawHistogram()));
  const [title, summary, status] = [
    element("h3"),
    element("p", { class: "muted counts" }),
    element("p", { role: "status" }),
  ];
  const [index, slice] = [element("span", { class: "index" }), element("div", { class: "slice", tabindex: "0" })];
  const fileName = () => `${wanted?.call}.${wanted?.slot}`;
  const histogramCsv = downloadButton(
    "the histogram",
    () => `${fileName()}.histogram`,
    () => [
      bins === "value" ? ["from", "to", "count"] : ["magnitude_from", "magnitude_to", "count"],
      ...(shown ? bars(shown, bins) : []),
    ],
  );
  const sliceCsv = downloadButton(
    "the slice",
    () => `${fileName()}.slice`,
    () => (shown ? sliceCells(shown) : []),
  );
  const content = element("div", {}, summary, plot.element, heading("Values from", index, sliceCsv), slice);
  const header = element("div", { class: "dump-heading" }, title, binPicker.element, histogramCsv);
  const root = element(
    "section",
    { class: "tensor", "aria-label": "Stored tensor", hidden: true },
    header,
    status,
    content,
  );

  /** @param {number[]} [corner] */
  async function load(corner) {
    const turn = ++asked;
    root.setAttribute("aria-busy", "true");
    /** @type {StoredTensor} */
    const answer = await get("dump_tensor", { ...wanted, at: corner?.join(",") }, { inBackground: true }).catch(
      (error) => ({ damage: error.message }),
    );
    if (turn !== asked) return;
    shown = answer.damage ? null : answer;
    status.textContent = answer.damage;
    status.className = answer.damage ? "cause" : "";
    content.hidden = binPicker.element.hidden = histogramCsv.hidden = !shown;
    if (shown) slice.replaceChildren(sliceTable(shown));
    if (shown && !corner) {
      summary.replaceChildren(...counts(shown));
      index.replaceChildren(...indexFields(shown, load));
      await drawHistogram();
    }
    if (turn === asked) root.removeAttribute("aria-busy");
  }

  async function drawHistogram() {
    if (!shown) return;
    themeChanged(isDark());
    binPicker.show(BINS, bins);
    const all = bars(shown, bins);
    plot.element.hidden = !all.length;
    if (!all.length) return;
    const heights = all.map(([, , count]) => count);
    const isLog = Math.max(...heights) > LOG_FROM * Math.min(...heights.filter(Boolean));
    const along = bins === "value" ? (/** @type {number} */ edge) => edge : Math.log10;
    const [from, to] = [0, 1].map((end) => all.map((bar) => along(Math.min(bar[end], Number.MAX_VALUE))));
    const trace = {
      ...{ type: "bar", x: from.map((edge, at) => edge / 2 + to[at] / 2), y: heights },
      width: from.map((edge, at) => (to[at] - edge) * 0.92 || 1),
      marker: { color: colour("line-0") },
      hovertext: all.map(([low, high, count]) => `${figure(low)} to ${figure(high)}: ${counted(count, "value")}`),
      hoverinfo: "text",
    };
    const decades = Math.max(1, Math.ceil((Math.max(...to) - Math.min(...from)) / 8));
    const ticks = bins === "value" ? { exponentformat: "e" } : { tickprefix: "1e", tickformat: "d", dtick: decades };
    await plot.draw([trace], {
      ...{ height: 150, margin: { l: 48, r: 8, t: 6, b: 22 }, hovermode: "x" },
      xaxis: { fixedrange: true, ...ticks },
      yaxis: {
        fixedrange: true,
        ...(isLog ? { type: "log", dtick: 1 } : { type: "linear" }),
        title: { text: "values" },
      },
    });
  }

  return {
    element: root,
    /** @param {Wanted | null} next */
    show(next) {
      wanted = next;
      root.hidden = !next;
      title.textContent = `Stored tensor ${next?.slot}`;
      if (next) return void load();
      asked += 1;
      root.removeAttribute("aria-busy");
    },
    redraw() {
      if (wanted && themeChanged(isDark())) drawHistogram();
    },
  };
}

/**
 * @param {StoredTensor} tensor
 * @param {string} bins
 * @returns {[from: number, to: number, count: number][]}
 */
function bars({ by_value, by_magnitude: { exponent, counts } }, bins) {
  if (bins === "value") return by_value.counts.map((count, at) => [by_value.edges[at], by_value.edges[at + 1], count]);
  return counts.map((count, at) => [2 ** (exponent + at), 2 ** (exponent + at + 1), count]);
}

/** @param {StoredTensor} tensor */
function counts({ size, counts: { zero, ...nonFinite }, first_non_finite, is_complex }) {
  const marks = Object.entries(nonFinite).map(([word, count]) => (count ? mark(word, `${whole(count)} ${word}`) : ""));
  const first = first_non_finite?.length ? ` the first at [${first_non_finite.join(", ")}]` : "";
  return [
    counted(size, "value"),
    is_complex ? ", by modulus" : "",
    zero ? `, ${whole(zero)} zero` : "",
    ...marks,
    first,
  ];
}

/**
 * A field for each axis.
 * @param {StoredTensor} tensor
 * @param {(corner: number[]) => void} onMove
 */
function indexFields({ shape, corner, size }, onMove) {
  const onchange = () => {
    const at = fields.map((field, axis) =>
      Math.max(0, Math.min(shape[axis] - 1, Math.floor(Number(field.value)) || 0)),
    );
    fields.forEach((field, axis) => (field.value = String(at[axis])));
    onMove(at);
  };
  const fields = (size ? shape : []).map((length, axis) => {
    const limits = { min: "0", max: `${length - 1}`, value: `${corner[axis]}`, title: `0 to ${length - 1}` };
    return element("input", { type: "number", "aria-label": `Index on axis ${axis}`, ...limits, onchange });
  });
  return ["[", ...fields, `] of [${shape.join(", ")}]`];
}

/**
 * With the indices as the first row and column.
 * @param {StoredTensor} tensor
 */
function sliceCells({ corner, values }) {
  const [top, left] = [corner.at(-2) ?? 0, corner.at(-1) ?? 0];
  const columns = (values[0] ?? []).map((_, at) => left + at);
  return [["", ...columns], ...values.map((row, at) => [corner.length < 2 ? "" : top + at, ...row])];
}

/** @param {StoredTensor} tensor */
function sliceTable(tensor) {
  const [columns, ...rows] = sliceCells(tensor);
  const sizes = tensor.values.flatMap((row) =>
    row.flatMap((value) => (typeof value === "number" ? Math.abs(value) : [])),
  );
  const largest = Math.max(...sizes) || 1;
  /** @param {number | string} value */
  const cell = (value) => {
    if (typeof value !== "number") return element("td", {}, mark(value) || value);
    const own = element("td", { class: value < 0 ? "below" : "above", title: String(value) }, figure(value, 3));
    own.style.setProperty("--share", `${Math.round((45 * Math.abs(value)) / largest)}%`);
    return own;
  };
  const lines = rows.map(([at, ...row]) =>
    element("tr", {}, element("th", { scope: "row" }, `${at}`), ...row.map(cell)),
  );
  const head = element("tr", {}, ...columns.map((at) => element("th", { scope: "col" }, `${at}`)));
  return element("table", { "aria-label": "Slice" }, element("thead", {}, head), element("tbody", {}, ...lines));
}
