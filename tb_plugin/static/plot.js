/**
 * The one door to plotly.
 * It reads markup in its labels, so names from a run go into the page around a chart, or through `plain`.
 */

import { element } from "./dom.js";
import { colour } from "./theme.js";

/**
 * @typedef {object} Listeners
 * @property {(range: [number, number] | null) => void} [onZoom] Along x. Null for a double click.
 * @property {() => boolean} [isZoomed] A click then waits to see whether it is half of a double click.
 * @property {(point: any) => void} [onClick]
 * @property {(point: any, pointer?: MouseEvent) => void} [onHover] Without a point when it ends.
 */

const DOUBLE_CLICK_MS = 300;
const OPTIONS = { displayModeBar: false, doubleClick: false, showTips: false, showAxisDragHandles: false };

/** @type {any} */
let Plotly;
/** @type {Promise<void> | null} */
let loading = null;

function loadPlotly() {
  return (loading ??= new Promise((resolve, reject) => {
    const onload = () => resolve(void (Plotly = /** @type {any} */ (window).Plotly));
    const onerror = () => {
      loading = null;
      reject(new Error("Cannot load plotly.js. Check that the plotly package is installed."));
    };
    document.head.append(element("script", { src: new URL("plotly.min.js", import.meta.url).href, onload, onerror }));
  }));
}

/** @param {string} text */
export function plain(text) {
  return text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;").replaceAll("%", "&#37;");
}

export class Plot {
  /** @type {any} Plotly adds `on` and `layout` to it with the first drawing. */
  element = element("div", { class: "plot" });
  #drawn = "";
  #listeners;
  #resizes = new ResizeObserver(() => {
    const width = this.element.clientWidth;
    if (width && width !== this.element.layout.width) Plotly.relayout(this.element, { width });
  });

  /** @param {Listeners} [listeners] */
  constructor(listeners = {}) {
    this.#listeners = listeners;
  }

  /**
   * Does nothing if it would draw the same again.
   * @param {object[]} traces
   * @param {Record<string, any>} layout Plotly's, with at least `height` and `margin`.
   */
  async draw(traces, layout) {
    this.element.style.height = `${layout.height}px`;
    await loadPlotly();
    const axis = { gridcolor: colour("grid"), zeroline: false };
    const themed = {
      ...{ paper_bgcolor: "transparent", plot_bgcolor: "transparent", showlegend: false },
      font: { family: getComputedStyle(document.body).fontFamily, size: 10, color: colour("muted") },
      hoverlabel: { bgcolor: colour("card"), bordercolor: colour("border"), font: { color: colour("text") } },
      ...layout,
      xaxis: { ...axis, fixedrange: !this.#listeners.onZoom, ...layout.xaxis },
      yaxis: { ...axis, fixedrange: true, ...layout.yaxis },
    };
    const drawing = JSON.stringify([traces, themed]);
    if (drawing === this.#drawn) return;
    this.#drawn = drawing;
    // Plotly writes into what it is given.
    const [ownTraces, ownLayout] = JSON.parse(drawing);
    const isNew = !this.element.layout;
    await Plotly.react(
      this.element,
      ownTraces,
      { ...ownLayout, width: this.element.clientWidth || undefined },
      OPTIONS,
    );
    if (isNew && this.element.on) this.#listen();
  }

  dispose() {
    this.#resizes.disconnect();
    Plotly?.purge(this.element);
  }

  #listen() {
    const { onZoom, isZoomed, onClick, onHover } = this.#listeners;
    let [click, doubledAt] = [0, -Infinity];
    this.element.on("plotly_click", (/** @type {any} */ { points }) => {
      clearTimeout(click);
      if (performance.now() - doubledAt < DOUBLE_CLICK_MS) return; // its second click comes after it
      if (isZoomed?.()) click = setTimeout(() => onClick?.(points[0]), DOUBLE_CLICK_MS);
      else onClick?.(points[0]);
    });
    this.element.on("plotly_hover", (/** @type {any} */ { points, event }) => onHover?.(points[0], event));
    this.element.on("plotly_unhover", () => onHover?.(null));
    this.element.on("plotly_doubleclick", () => {
      clearTimeout(click);
      doubledAt = performance.now();
      onZoom?.(null);
    });
    this.element.on("plotly_relayout", (/** @type {Record<string, number>} */ change) => {
      if (!("xaxis.range[0]" in change)) return;
      this.#drawn = "";
      const first = Math.max(0, Math.round(change["xaxis.range[0]"]));
      onZoom?.([first, Math.max(first, Math.round(change["xaxis.range[1]"]))]);
    });
    this.#resizes.observe(this.element);
  }
}
