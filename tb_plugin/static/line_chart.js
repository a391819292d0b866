/** Statistics over steps. A band spans the values that share a point; a cross marks a step that is not finite. */

import { plain } from "./plot.js";
import { SPECIAL_COLOURS, colour } from "./theme.js";

/** @typedef {import("./api.js").Line} Line */

const FEW_POINTS = 40;
const CROSS_HEIGHTS = { NaN: 0.88, Inf: 0.68, "-Inf": 0.12 };

/**
 * @param {[name: string, line: Line][]} lines The colour of each is `--line-<index>`.
 * @returns {{traces: object[], layout: Record<string, any>}}
 */
export function lineChart(lines) {
  const lows = lines.flatMap(([, line]) => line.low);
  const [low, high] = [Math.min(...lows), Math.max(...lines.flatMap(([, line]) => line.high))];
  // On a linear axis one blow-up flattens everything before it.
  const positive = lows.filter((value) => value > 0);
  const decades = Math.log10(high) - Math.log10(Math.min(...positive));
  const isLog = low >= 0 && positive.length > 0.9 * lows.length && decades > 2;
  const rangemode = low < 0 ? "normal" : "nonnegative";
  const linear = { type: "linear", nticks: 5, rangemode, tickformat: high >= 1e4 ? ".5~g" : "" };
  return {
    traces: [...lines.flatMap(([name, line], index) => band(name, line, index)), ...crosses(lines)],
    layout: {
      hovermode: "x unified",
      yaxis: {
        ...(isLog ? { type: "log", dtick: Math.ceil(decades / 3) } : linear),
        exponentformat: "e",
        showticklabels: lows.length > 0,
      },
      yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
    },
  };
}

/**
 * @param {string} name
 * @param {Line} line
 * @param {number} index
 * @returns {object[]}
 */
function band(name, { step, low, high }, index) {
  const color = colour(`line-${index}`);
  const mode = step.length < FEW_POINTS ? "lines+markers" : "lines";
  const edge = { x: step, mode, line: { color, width: 1.5 }, marker: { size: 4 } };
  const label = (/** @type {string} */ values) => `${plain(name)} ${values}<extra></extra>`;
  if (low.every((value, point) => value === high[point])) {
    return [{ ...edge, y: high, hovertemplate: label("%{y:.5~g}") }];
  }
  const thin = { ...edge, line: { color, width: 1 } };
  const hovertemplate = label("%{customdata:.5~g} to %{y:.5~g}");
  return [
    { ...thin, y: low, hoverinfo: "skip" },
    { ...thin, y: high, customdata: low, fill: "tonexty", fillcolor: `${color}55`, hovertemplate },
  ];
}

/** @param {[string, Line][]} lines */
function crosses(lines) {
  return /** @type {const} */ (["-Inf", "Inf", "NaN"]).flatMap((state) => {
    const x = [...new Set(lines.flatMap(([, line]) => line.non_finite[state]))];
    if (!x.length) return [];
    const color = colour(SPECIAL_COLOURS[state]);
    const isAtLeftEdge = lines.every(([, line]) => !(line.step[0] < x[0]));
    const textposition = isAtLeftEdge ? `${state === "-Inf" ? "top" : "bottom"} right` : "middle left";
    return {
      ...{ name: state, x, y: x.map(() => CROSS_HEIGHTS[state]), yaxis: "y2" },
      ...{ mode: "markers+text", text: [`${state} `], textposition, textfont: { color: colour("text") } },
      marker: { symbol: "x-thin", size: 5, line: { color, width: 1.2 } },
      hovertemplate: `${state}<extra></extra>`,
    };
  });
}
