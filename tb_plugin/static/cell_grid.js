/** Coloured cells with a name before each row, an axis above and a legend below. Every heatmap is drawn by it. */

import { changeDetector, element } from "./dom.js";
import { downloadButton } from "./download.js";
import { colouring, legend } from "./heatmap_colours.js";
import { Plot } from "./plot.js";
import { rowList } from "./row_list.js";
import { edges, upright } from "./step_axis.js";
import { colour, isDark } from "./theme.js";

/**
 * @typedef {object} Cells
 * @property {string} label Of the rows.
 * @property {import("./row_list.js").Row[]} rows
 * @property {number} chosen A row, or -1.
 * @property {import("./api.js").Bins} columns
 * @property {{title: string, range: import("./api.js").Range} & Record<string, any>} axis The rest is plotly's.
 * @property {number} [heldUntil] The last column reaches so far.
 * @property {number | null} cursor The chosen place on the axis.
 * @property {import("./api.js").Reading[][]} value
 * @property {(number | null)[][]} shade
 * @property {import("./api.js").Range | null} limits
 * @property {import("./selection.js").Selected["scale"]} scale
 * @property {{x: number, row: number, began: boolean}[]} marks
 * @property {(row: number, column: number) => (Node | string)[]} describe
 * @property {string} note
 * @property {string} whyEmpty
 * @property {string} fileName
 * @property {() => import("./download.js").Rows} table
 *
 * @typedef {object} Listeners
 * @property {(row: number, column?: number) => void} onPick
 * @property {(range: [number, number] | null) => void} [onZoom]
 * @property {() => boolean} [isZoomed]
 * @property {(module: string, isOpen: boolean) => void} [onFold]
 */

const ROW_HEIGHT = { least: 14, most: 30, total: 480 };

/**
 * @param {Listeners} listeners
 * @param {HTMLElement[]} strips They stay above the cells, on the same axis.
 */
export function cellGrid({ onPick, onZoom, isZoomed, onFold }, ...strips) {
  /** @type {Cells} */
  let shown;
  const tooltip = element("div", { class: "tooltip", hidden: true });
  const plot = new Plot({ onZoom, isZoomed, onHover, onClick: ({ pointIndex: [row, column] }) => onPick(row, column) });
  const [axis, axisTitle] = [new Plot(), element("span")];
  const names = rowList(onPick, onFold);
  const outline = element("div", { class: "outline" });
  const grid = element("div", { class: "grid" }, names.element, plot.element, outline);
  const ruler = element("div", { class: "strip ruler" }, axisTitle, axis.element);
  const [head, empty] = [element("div", { class: "grid-head" }, ...strips, ruler), element("p", { class: "empty" })];
  const scroller = element("div", { class: "scroller", onscroll: () => (tooltip.hidden = true) }, head, grid, empty);
  const [keys, note] = [element("span", { class: "keys" }), element("span", { class: "muted" })];
  const download = downloadButton(
    "the heatmap",
    () => shown.fileName,
    () => shown.table(),
  );
  const footer = element(
    "div",
    { class: "legend", hidden: true },
    keys,
    element("span", { class: "extent" }, note, download),
  );
  const legendChanged = changeDetector();

  /**
   * @param {{pointIndex: [number, number]} | null} point
   * @param {MouseEvent} [pointer]
   */
  function onHover(point, pointer) {
    tooltip.hidden = !point;
    if (!point || !pointer) return;
    tooltip.replaceChildren(...shown.describe(...point.pointIndex));
    tooltip.style.left = `${Math.max(Math.min(pointer.clientX + 14, innerWidth - tooltip.offsetWidth - 8), 0)}px`;
    tooltip.style.top = `${Math.max(pointer.clientY - tooltip.offsetHeight - 10, 0)}px`;
  }

  return {
    element: element("div", { class: "cell-grid" }, scroller, footer, tooltip),
    /** Scrolls the chosen row to the middle. */
    centre() {
      const room = scroller.clientHeight - grid.offsetTop;
      scroller.scrollTop = shown.chosen < 0 ? 0 : outline.offsetTop - room / 2;
    },
    /** @param {Cells} cells */
    async draw(cells) {
      const { rows, chosen, columns, cursor, marks } = (shown = cells);
      const isEmpty = !columns.count || !rows.length;
      empty.textContent = isEmpty ? cells.whyEmpty : "";
      grid.hidden = footer.hidden = ruler.hidden = isEmpty;
      names.show(cells.label, isEmpty ? [] : rows, chosen);
      if (isEmpty) return;
      const { least, most, total } = ROW_HEIGHT;
      const rowHeight = Math.min(Math.max(Math.floor(total / rows.length), least), most);
      grid.style.setProperty("--row", `${rowHeight}px`);
      outline.hidden = chosen < 0;
      outline.style.setProperty("--index", String(chosen));
      const entries = legend(cells);
      if (
        legendChanged(
          entries.map((entry) => entry.textContent),
          cells.scale,
          isDark(),
        )
      )
        keys.replaceChildren(...entries);
      note.textContent = cells.note;
      const { title, ...xaxis } = cells.axis;
      axisTitle.textContent = title;
      const trace = {
        ...{ type: "heatmap", showscale: false, hoverinfo: "none", ...colouring(cells) },
        x: edges(columns, cells.heldUntil),
      };
      await Promise.all([
        plot.draw([trace, ...markers(marks)], {
          ...{ height: rows.length * rowHeight, margin: { l: 0, r: 0, t: 0, b: 0 } },
          ...{
            xaxis: { visible: false, range: xaxis.range },
            yaxis: { visible: false, range: [rows.length - 0.5, -0.5] },
          },
          shapes: cursor === null ? [] : [upright(cursor, "muted")],
        }),
        axis.draw([], {
          ...{ height: 24, margin: { l: 0, r: 0, t: 16, b: 0 }, yaxis: { visible: false } },
          xaxis: { ...xaxis, side: "top", showgrid: false, ticks: "inside", ticklabeloverflow: "hide past div" },
        }),
      ]);
    },
  };
}

/**
 * A ring where an incident began, and a diamond for what followed; each on a halo, to show on any colour.
 * @param {Cells["marks"]} marks
 */
function markers(marks) {
  return [false, true].flatMap((began) => {
    const own = marks.filter((mark) => mark.began === began);
    const [size, symbol, width] = began ? [15, "circle", 2.5] : [7, "diamond", 1.5];
    return [
      ["card", width + 2.5],
      ["error", width],
    ].map(([tone, width]) => ({
      ...{ x: own.map(({ x }) => x), y: own.map(({ row }) => row), mode: "markers", hoverinfo: "skip" },
      marker: { size, symbol, color: "rgba(0,0,0,0)", line: { color: colour(String(tone)), width } },
    }));
  });
}
