/** A chart with its title, the key to its colours and its download; and the commonest kind, lines over steps. */

import { changeDetector, element } from "./dom.js";
import { downloadButton } from "./download.js";
import { lineChart, lineRows } from "./line_chart.js";
import { overSteps, stepPlot } from "./step_axis.js";

/**
 * @typedef {object} Caption
 * @property {string} title
 * @property {string} [subject] A name from the run.
 * @property {[swatch: string, text: string][]} keys
 * @property {string} fileName
 * @property {() => import("./download.js").Rows} rows
 *
 * @typedef {object} Lines
 * @property {string} title
 * @property {string} [subject]
 * @property {import("./line_chart.js").Series[]} series
 * @property {import("./api.js").Spread | null} [spread]
 * @property {string} [file] What stands for the subject in the name of the download.
 * @property {number} [height]
 * @property {object[]} [shapes] Instead of the lines that mark the incidents.
 */

export const MARGIN = { l: 54, r: 8, t: 4, b: 18 };

/**
 * @param {string} swatch Its class.
 * @param {string} text
 */
export function key(swatch, text) {
  return element("span", { class: "key" }, swatch ? element("i", { class: swatch }) : "", text);
}

/** @param {import("./plot.js").Plot} plot */
export function figure(plot) {
  /** @type {Caption} */
  let shown;
  const changed = changeDetector();
  const words = element("span", { class: "keys" });
  const download = downloadButton(
    "the chart",
    () => shown.fileName,
    () => shown.rows(),
  );
  const root = element("figure", {}, element("figcaption", {}, words, download), plot.element);
  return {
    element: root,
    dispose: () => plot.dispose(),
    /** @param {Caption} caption */
    caption(caption) {
      const { title, subject, keys } = (shown = caption);
      if (!changed(title, subject, keys)) return;
      root.ariaLabel = [title, subject, ...(title ? [] : keys.map(([, text]) => text))].filter(Boolean).join(" ");
      words.replaceChildren(
        title ? element("h3", {}, title) : "",
        subject ? element("code", {}, subject) : "",
        ...keys.map(([swatch, text]) => key(swatch, text)),
      );
    },
  };
}

/**
 * @param {import("./selection.js").Selection} selection
 * @param {number} usualHeight
 */
export function lineFigure(selection, usualHeight) {
  const plot = stepPlot(selection);
  const { caption, ...part } = figure(plot);
  return {
    ...part,
    /**
     * @param {import("./index.js").Context} context
     * @param {Lines} lines
     */
    draw(context, { title, subject, file = subject, series, spread, shapes, height = usualHeight }) {
      /** @type {Caption["keys"]} */
      const keys = series.map(({ name, isDashed }, index) => [`line-${index}${isDashed ? " dashed" : ""}`, name]);
      if (spread) keys.push(["ranks", "all ranks"]);
      if (keys.length === 1 && keys[0][1] === title) keys.pop();
      const fileName = [...new Set([title, file, ...series.map(({ name }) => name)])].filter(Boolean).join("-");
      caption({ title, subject, keys, fileName, rows: () => lineRows(series, spread) });
      const { traces, layout } = lineChart(series, spread);
      return plot.draw(traces, { ...layout, ...overSteps(context), ...(shapes && { shapes }), height, margin: MARGIN });
    },
  };
}
