/** A list of names: real buttons, so that names stay text and the keyboard reaches them. */

import { changeDetector, element } from "./dom.js";

/**
 * @typedef {object} Row
 * @property {string} text
 * @property {boolean} [isMarked]
 * @property {string | null} [module] The folded module that it stands for.
 * @property {string | null} [parent] The module that it can be folded into.
 */

/** @type {Record<string, number>} */
const MOVES = { ArrowDown: 1, ArrowUp: -1, PageDown: 10, PageUp: -10, End: Infinity, Home: -Infinity };

/**
 * @param {(row: number) => void} onPick
 * @param {(module: string, isOpen: boolean) => void} [onFold]
 */
export function rowList(onPick, onFold) {
  const list = element("div", { class: "rows", role: "listbox", onkeydown });
  const changed = changeDetector();
  /** @type {HTMLButtonElement[]} */
  let options = [];
  /** @type {Row[]} */
  let shown = [];

  /** @param {KeyboardEvent} event */
  function onkeydown(event) {
    const at = options.findIndex((option) => option === event.target);
    const { module, parent } = shown[at];
    if (event.altKey) return;
    if (event.key === "ArrowRight" && module) onFold?.(module, true);
    else if (event.key === "ArrowLeft" && parent) onFold?.(parent, false);
    else if (event.key in MOVES) {
      const option = options[Math.min(Math.max(at + MOVES[event.key], 0), options.length - 1)];
      option.focus();
      option.click();
    } else return;
    event.preventDefault();
  }

  /**
   * @param {string} module
   * @param {boolean} opens
   */
  function twisty(module, opens) {
    const onclick = (/** @type {Event} */ event) => (event.stopPropagation(), onFold?.(module, opens));
    const title = opens ? `Open ${module} (→)` : `Fold ${module} (←)`;
    return element("i", { class: opens ? "opens" : "folds", title, "aria-hidden": "true", onclick });
  }

  /**
   * @param {Row} row
   * @param {number} at
   */
  function option({ text, module, parent, isMarked }, at) {
    const attributes = { role: "option", title: text, class: isMarked ? "marked" : "", onclick: () => onPick(at) };
    const name = element("span", {}, element("bdi", {}, text));
    const [folds, opens] = [parent && twisty(parent, false), module && twisty(module, true)];
    return element("button", attributes, (onFold && folds) || "", name, (onFold && opens) || "");
  }

  return {
    element: list,
    /** @param {number} row */
    reveal: (row) => options[row]?.scrollIntoView({ block: "nearest" }),
    /**
     * @param {string} label
     * @param {Row[]} rows
     * @param {number} chosen A row, or -1.
     */
    show(label, rows, chosen) {
      list.ariaLabel = label;
      if (changed(rows)) {
        const focused = options.findIndex((old) => old === document.activeElement);
        [shown, options] = [rows, rows.map(option)];
        list.replaceChildren(...options);
        if (focused >= 0) (options[chosen] ?? options[focused] ?? options.at(-1))?.focus({ preventScroll: true });
      }
      options.forEach((button, row) => {
        button.ariaSelected = String(row === chosen);
        button.tabIndex = row === Math.max(chosen, 0) ? 0 : -1;
      });
    },
  };
}
