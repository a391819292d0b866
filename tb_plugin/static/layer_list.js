/** The heatmap's row labels: real buttons, so that names stay text and the keyboard reaches them. */

import { changeDetector, element } from "./dom.js";
import { layerTitle } from "./words.js";

/** @type {Record<string, number>} */
const MOVES = { ArrowDown: 1, ArrowUp: -1, PageDown: 10, PageUp: -10, End: Infinity, Home: -Infinity };

/** @param {(layer: string) => void} onPick */
export function layerList(onPick) {
  const list = element("div", { class: "layers", role: "listbox", "aria-label": "Layers", onkeydown: move });
  const changed = changeDetector();
  /** @type {HTMLButtonElement[]} */
  let options = [];

  /** @param {KeyboardEvent} event */
  function move(event) {
    if (!(event.key in MOVES)) return;
    event.preventDefault();
    const next = options.findIndex((option) => option === event.target) + MOVES[event.key];
    const option = options[Math.min(Math.max(next, 0), options.length - 1)];
    option.focus();
    option.click();
  }

  /** @param {import("./api.js").Heatmap["rows"][number]} row */
  function option({ layer, folded }) {
    const text = layerTitle(layer) + (folded ? ` (+${folded})` : "");
    return element("button", { role: "option", title: text, onclick: () => onPick(layer) }, element("bdi", {}, text));
  }

  return {
    element: list,
    /**
     * @param {import("./api.js").Heatmap} heatmap
     * @param {number} chosen A row, or -1.
     */
    show({ rows, marks }, chosen) {
      if (changed(rows)) {
        const focused = options.findIndex((old) => old === document.activeElement);
        options = rows.map(option);
        list.replaceChildren(...options);
        options[focused]?.focus({ preventScroll: true });
      }
      options.forEach((button, row) => {
        button.ariaSelected = String(row === chosen);
        button.tabIndex = row === Math.max(chosen, 0) ? 0 : -1;
        button.classList.toggle("marked", marks.some((mark) => mark.row === row));
      });
    },
  };
}
