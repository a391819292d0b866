/**
 * The one door to plotly: a chart over the shared step axis, where dragging zooms every chart.
 * Plotly reads markup in its labels, so names from a run go into the page around a chart, or through `plain`.
 */

import { element } from "./dom.js";
import { colour } from "./theme.js";

/** @type {any} */
let Plotly;

/** Resolves when charts can be drawn. After a failure it can be called again. */
export async function loadPlotly() {
  if (Plotly) return;
  await new Promise((onload, reject) => {
    const onerror = () => reject(new Error("Cannot load plotly.js. Check that the plotly package is installed."));
    document.head.append(element("script", { src: new URL("plotly.min.js", import.meta.url).href, onload, onerror }));
  });
  Plotly = /** @type {any} */ (window).Plotly;
}

/** @param {string} text */
export function plain(text) {
  return text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;").replaceAll("%", "&#37;");
}

export class StepPlot {
  /** @type {any} Plotly adds `on` to it with the first drawing. */
  element = element("div", { class: "plot" });
  #listeners;
  #resizes = new ResizeObserver(() => {
    const width = this.element.clientWidth;
    if (width && width !== this.element.layout.width) Plotly.relayout(this.element, { width });
  });

  /**
   * @param {import("./selection.js").Selection} selection
   * @param {Record<string, (event: any) => void>} [listeners] By the name of plotly's event.
   */
  constructor(selection, listeners = {}) {
    this.#listeners = {
      ...listeners,
      plotly_doubleclick: () => selection.set({ steps: null }),
      /** @param {Record<string, number>} change */
      plotly_relayout(change) {
        if (!("xaxis.range[0]" in change)) return;
        const first = Math.max(0, Math.round(change["xaxis.range[0]"]));
        selection.set({ steps: [first, Math.max(first, Math.round(change["xaxis.range[1]"]))] });
      },
    };
  }

  /**
   * @param {import("./index.js").Context} context
   * @param {object[]} traces
   * @param {Record<string, any>} layout Plotly's, with at least `height` and `margin`.
   */
  async draw({ range, run }, traces, layout) {
    const isNew = !this.element.layout;
    const incidents = run.incidents.first.filter(({ rank }) => rank === run.rank);
    const axis = { gridcolor: colour("grid"), zeroline: false };
    // Steps are whole numbers.
    const ticks = range[1] - range[0] < 8 ? { dtick: 1 } : {};
    this.element.style.height = `${layout.height}px`;
    await Plotly.react(
      this.element,
      traces,
      {
        width: this.element.clientWidth || undefined,
        paper_bgcolor: "transparent",
        plot_bgcolor: "transparent",
        font: { family: getComputedStyle(document.body).fontFamily, size: 10, color: colour("muted") },
        hoverlabel: { bgcolor: colour("card"), bordercolor: colour("border"), font: { color: colour("text") } },
        showlegend: false,
        shapes: incidents.map(({ step }) => ({
          ...{ type: "line", x0: step, x1: step, yref: "paper", y0: 0, y1: 1, layer: "below" },
          line: { color: colour("error"), width: 1, dash: "dot" },
        })),
        ...layout,
        xaxis: { ...axis, ...ticks, range: [...range], tickformat: "d", tickangle: 0, ...layout.xaxis },
        yaxis: { ...axis, fixedrange: true, ...layout.yaxis },
      },
      { displayModeBar: false, doubleClick: false, showTips: false, showAxisDragHandles: false },
    );
    if (!isNew) return;
    for (const [name, listener] of Object.entries(this.#listeners)) this.element.on(name, listener);
    this.#resizes.observe(this.element);
  }

  dispose() {
    this.#resizes.disconnect();
    Plotly.purge(this.element);
  }
}
