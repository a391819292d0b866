/** Statistics over steps. A band spans the values that share a point; a cross marks a step that is not finite. */

import { plain } from "./plot.js";
import { SPECIAL_COLOURS, colour } from "./theme.js";

/**
 * @typedef {import("./api.js").Line} Line
 * @typedef {import("./api.js").Spread} Spread
 * @typedef {{name: string, line: Line, isDashed?: boolean}} Series The colour of each is `--line-<index>`.
 */

const FEW_POINTS = 40;
const CROSS_HEIGHTS = { NaN: 0.92, Inf: 0.8, "-Inf": 0.1 };
const CROSS_SPACING = 0.1;
const NON_FINITE = /** @type {const} */ (["-Inf", "Inf", "NaN"]);

/**
 * @param {Series[]} series
 * @param {Spread | null} [spread] Of all ranks, drawn behind.
 * @returns {{traces: object[], layout: Record<string, any>}}
 */
export function lineChart(series, spread) {
  // Two runs' crosses would hide each other.
  const apart = series.some(({ isDashed }) => isDashed);
  const marks = apart ? series.flatMap((one, at) => crosses([one], `${one.name} `, at)) : crosses(series, "", 0);
  return {
    traces: [...(spread ? ranksBand(spread, series) : []), ...series.flatMap(band), ...marks],
    layout: {
      hovermode: "x unified",
      yaxis: valueAxis([...series.map(({ line }) => line), ...(spread ? [spread] : [])], marks.length > 0),
      yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
    },
  };
}

/**
 * @param {{low: number[], high: number[]}[]} lines
 * @param {boolean} hasCrosses They get room above the lines.
 */
function valueAxis(lines, hasCrosses) {
  const lows = lines.flatMap(({ low }) => low);
  if (!lows.length) return { showticklabels: false, showgrid: false };
  const [low, high] = [Math.min(...lows), Math.max(...lines.flatMap(({ high }) => high))];
  const padded = (/** @type {number} */ from, /** @type {number} */ to) => {
    if (from === to) return to ? [to - Math.abs(to) / 2, to + Math.abs(to) / 2] : [-0.06, 1];
    return [from - 0.06 * (to - from), to + (hasCrosses ? 0.3 : 0.06) * (to - from)];
  };
  // On a linear axis one blow-up flattens everything before it.
  const positive = lows.filter((value) => value > 0);
  const [least, most] = [Math.min(...positive), high].map(Math.log10);
  if (low >= 0 && positive.length > 0.9 * lows.length && most - least > 2) {
    return { type: "log", range: padded(least, most), dtick: Math.ceil((most - least) / 3), exponentformat: "e" };
  }
  const tickformat = Math.max(high, -low) >= 1e4 ? ".5~g" : "";
  return { type: "linear", range: padded(low, high), nticks: 5, tickformat, exponentformat: "e" };
}

/**
 * What `lineChart` draws, as a table.
 * @param {Series[]} series
 * @param {Spread | null} [spread]
 * @returns {import("./download.js").Rows}
 */
export function lineRows(series, spread) {
  const own = series.flatMap(({ name, line }) => {
    const finite = line.step.map((step, at) => ({ step, values: [line.low[at], line.high[at]] }));
    const others = NON_FINITE.flatMap((state) =>
      line.non_finite[state].map((step) => ({ step, values: [state, state] })),
    );
    return [...finite, ...others].sort((a, b) => a.step - b.step).map(({ step, values }) => [name, step, ...values]);
  });
  if (!spread) return [["series", "step", "low", "high"], ...own];
  const columns = /** @type {const} */ (["step", "low", "high", "median", "low_rank", "high_rank"]);
  return [
    ["series", ...columns],
    ...own.map((row) => [...row, "", "", ""]),
    ...spread.step.map((_, at) => ["all ranks", ...columns.map((column) => spread[column][at])]),
    ...spread.non_finite.map(({ step, rank }) => ["not finite", step, "", "", "", rank, rank]),
  ];
}

/**
 * @param {Series} series
 * @param {number} index
 * @returns {object[]}
 */
function band({ name, line: { step, low, high }, isDashed }, index) {
  const [color, dash] = [colour(`line-${index}`), isDashed ? "4px,3px" : "solid"];
  const mode = step.length < FEW_POINTS ? "lines+markers" : "lines";
  const edge = { x: step, mode, line: { color, width: 1.5, dash }, marker: { size: isDashed ? 3 : 4 } };
  const label = (/** @type {string} */ values) => `${plain(name)} ${values}<extra></extra>`;
  if (low.every((value, point) => value === high[point])) {
    return [{ ...edge, y: high, hovertemplate: label("%{y:.5~g}") }];
  }
  const thin = { ...edge, line: { color, width: 1, dash } };
  const hovertemplate = label("%{customdata:.5~g} to %{y:.5~g}");
  return [
    { ...thin, y: low, hoverinfo: "skip" },
    { ...thin, y: high, customdata: low, fill: "tonexty", fillcolor: `${color}55`, hovertemplate },
  ];
}

/**
 * @param {Spread} spread
 * @param {Series[]} series
 */
function ranksBand({ step, low, high, low_rank, high_rank, non_finite }, series) {
  const edge = { x: step, mode: "lines", line: { color: colour("ranks"), width: 0.5 } };
  const label = (/** @type {string} */ end) => `${end} %{y:.5~g} on rank %{customdata}<extra></extra>`;
  const told = new Set(series.flatMap(({ line }) => Object.values(line.non_finite).flat()));
  const elsewhere = non_finite.filter(({ step }) => !told.has(step));
  return [
    { ...edge, y: low, customdata: low_rank, hovertemplate: label("lowest") },
    {
      ...{ ...edge, y: high, customdata: high_rank, hovertemplate: label("highest") },
      ...{ fill: "tonexty", fillcolor: `${colour("ranks")}66` },
    },
    {
      ...{ x: elsewhere.map(({ step }) => step), y: elsewhere.map(() => CROSS_HEIGHTS.NaN), yaxis: "y2" },
      ...{ mode: "markers", marker: { symbol: "circle-open", size: 6, color: colour("nan") } },
      customdata: elsewhere.map(({ rank }) => rank),
      hovertemplate: "NaN or Inf on rank %{customdata}<extra></extra>",
    },
  ];
}

/**
 * @param {Series[]} series
 * @param {string} prefix
 * @param {number} lane
 */
function crosses(series, prefix, lane) {
  return NON_FINITE.flatMap((state) => {
    const x = [...new Set(series.flatMap(({ line }) => line.non_finite[state]))].sort((a, b) => a - b);
    if (!x.length) return [];
    const [color, text] = [colour(SPECIAL_COLOURS[state]), `${plain(prefix)}${state}`];
    const isAtLeftEdge = series.every(({ line }) => !(line.step[0] < x[0]));
    const textposition = isAtLeftEdge ? `${state === "-Inf" ? "top" : "bottom"} right` : "middle left";
    const height = CROSS_HEIGHTS[state] + lane * CROSS_SPACING * (state === "-Inf" ? 1 : -2);
    return {
      ...{ name: state, x, y: x.map(() => height), yaxis: "y2" },
      ...{
        mode: "markers+text",
        cliponaxis: false,
        text: [`${text} `],
        textposition,
        textfont: { color: colour("text") },
      },
      marker: { symbol: "x-thin", size: 5, line: { color, width: 1.2 } },
      hovertemplate: `${text}<extra></extra>`,
    };
  });
}
