/**
 * An ARIA tree of any size: only the lines near the view are fetched and drawn. The focus stays on the tree itself,
 * and the selection follows the keys.
 */

import { element } from "./dom.js";
import { Branch } from "./dump_branch.js";

/** Also in dumps.css. */
const LINE_PIXELS = 24;
const SPARE_LINES = 40;
let trees = 0;

/**
 * @template Row
 * @typedef {object} Look
 * @property {(row: Row) => (Node | string)[]} cells The first is indented.
 * @property {(row: Row) => string} classes
 * @property {(row: Row) => boolean} hasChildren
 * @property {(row: Row) => void} onPick
 * @property {(error: Error) => void} onError
 */

/** @template Row */
export class LazyTree {
  /** @type {Branch<Row> | null} */
  #root = null;
  /** @type {string | null} */
  #chosen = null;
  /** @type {import("./dump_branch.js").Spot<Row> | null} Null while the chosen row is not in the tree. */
  #cursor = null;
  /** @type {Map<string, HTMLElement>} Kept from one drawing to the next, so that a click outlasts it. */
  #drawn = new Map();
  #id = `tree${(trees += 1)}`;
  #lines = element("div", { class: "lines", role: "none" });
  #keys = Promise.resolve();
  #look;

  /**
   * @param {string} label
   * @param {Look<Row>} look
   */
  constructor(label, look) {
    this.#look = look;
    const attributes = { class: "call-tree", role: "tree", tabindex: "0", "aria-label": label };
    const listeners = { onscroll: () => this.#draw(), onkeydown: (/** @type {KeyboardEvent} */ e) => this.#onKey(e) };
    this.element = element("div", { ...attributes, ...listeners }, this.#lines);
    new ResizeObserver(() => this.#draw()).observe(this.element);
  }

  get total() {
    return this.#root?.total ?? 0;
  }

  /**
   * The old rows stand until the new ones are there.
   * @param {import("./dump_branch.js").Source<Row>} source
   * @param {boolean} keepsPlace Whether what is open, and the scroll position, stay.
   */
  async show(source, keepsPlace) {
    const root = new Branch(source);
    await root.fetch(0);
    if (keepsPlace && this.#root) {
      await root.expandLike(this.#root);
      await Promise.all(this.#spotsInView(root).map(({ branch, index }) => branch.fetch(index)));
    }
    [this.#root, this.#cursor] = [root, null];
    this.#drawn.clear();
    if (!keepsPlace) this.element.scrollTop = 0;
    this.#draw();
  }

  /**
   * Selects a row and scrolls to it. In a list that is no tree, the outer keys are simply not found.
   * @param {string[]} keys From the outermost row around it to its own.
   */
  async reveal(keys) {
    let branch = this.#root;
    this.#chosen = keys.at(-1) ?? null;
    for (const key of keys) {
      const index = await branch?.find(key);
      if (!branch || index === undefined) break;
      if (key !== keys.at(-1)) branch = await branch.expand(index);
      else this.#scrollTo(branch.lineOf(index), true);
    }
    this.#draw();
  }

  /** Opens each row that is the only one with children among its siblings, as a model is. */
  async expandOutermost() {
    for (let branch = this.#root; branch;) {
      const parents = [...branch.rows].filter(([, row]) => this.#look.hasChildren(row));
      const [first] = parents;
      branch = first && (branch === this.#root || parents.length <= 2) ? await branch.expand(first[0]) : null;
    }
    this.#draw();
  }

  collapse() {
    this.#root?.open.clear();
    this.#draw();
  }

  /** @param {Branch<Row>} root */
  #spotsInView(root) {
    const top = Math.floor(this.element.scrollTop / LINE_PIXELS);
    const end = Math.min(root.lines, top + Math.ceil(this.element.clientHeight / LINE_PIXELS) + SPARE_LINES);
    const first = Math.max(0, Math.min(top, end) - SPARE_LINES);
    return Array.from({ length: end - first }, (_, offset) => ({
      ...root.spotAt(first + offset),
      line: first + offset,
    }));
  }

  #draw() {
    const root = this.#root;
    if (!root) return;
    this.#lines.style.height = `${root.lines * LINE_PIXELS}px`;
    const spots = this.#spotsInView(root);
    const missing = spots.filter(({ branch, index }) => !branch.rows.has(index));
    const drawn = new Map();
    this.element.removeAttribute("aria-activedescendant");
    for (const spot of spots) {
      const row = spot.branch.rows.get(spot.index);
      if (!row) continue;
      const key = root.source.key(row);
      const item = this.#drawn.get(key) ?? this.#item(row, spot);
      drawn.set(key, item);
      item.style.top = `${spot.line * LINE_PIXELS}px`;
      item.id = `${this.#id}-${spot.line}`;
      item.setAttribute("aria-selected", String(key === this.#chosen));
      if (this.#look.hasChildren(row)) item.setAttribute("aria-expanded", String(spot.branch.open.has(spot.index)));
      if (key !== this.#chosen) continue;
      this.#cursor = spot;
      this.element.setAttribute("aria-activedescendant", item.id);
    }
    this.#drawn = drawn;
    this.#place([...drawn.values()]);
    if (!missing.length) return;
    Promise.all(missing.map(({ branch, index }) => branch.fetch(index))).then(() => {
      if (missing.some(({ branch, index }) => branch.rows.has(index))) this.#draw();
    }, this.#look.onError);
  }

  /** @param {HTMLElement[]} items */
  #place(items) {
    const kept = new Set(items);
    for (const child of [...this.#lines.children]) if (!kept.has(/** @type {HTMLElement} */ (child))) child.remove();
    items.forEach((item, at) => {
      if (this.#lines.children[at] !== item) this.#lines.insertBefore(item, this.#lines.children[at] ?? null);
    });
  }

  /**
   * @param {Row} row
   * @param {import("./dump_branch.js").Spot<Row>} spot
   */
  #item(row, spot) {
    const twisty = element("span", { class: "twisty", "aria-hidden": "true" });
    const place = { "aria-level": `${spot.level}`, "aria-posinset": `${spot.index + 1}` };
    /** @param {MouseEvent} event */
    const onclick = (event) => {
      if (event.target !== twisty) this.#pick(spot);
      if (event.target === twisty || event.detail === 2) this.#toggle(spot).catch(this.#look.onError);
    };
    const item = element(
      "div",
      { role: "treeitem", class: this.#look.classes(row), ...place, "aria-setsize": `${spot.branch.total}`, onclick },
      twisty,
      ...this.#look.cells(row),
    );
    item.style.setProperty("--level", `${spot.level - 1}`);
    return item;
  }

  /** @param {import("./dump_branch.js").Spot<Row>} spot */
  #pick(spot) {
    const row = spot.branch.rows.get(spot.index);
    if (!row) return;
    [this.#chosen, this.#cursor] = [spot.branch.source.key(row), spot];
    this.#scrollTo(spot.branch.lineOf(spot.index), false);
    this.#draw();
    this.#look.onPick(row);
  }

  /** @param {import("./dump_branch.js").Spot<Row>} spot */
  async #toggle({ branch, index }) {
    const row = branch.rows.get(index);
    if (!branch.open.delete(index) && row && this.#look.hasChildren(row)) await branch.expand(index);
    this.#draw();
  }

  /**
   * @param {number} line
   * @param {boolean} isJump A jump to a line that is out of sight puts it in the middle.
   */
  #scrollTo(line, isJump) {
    const { scrollTop, clientHeight } = this.element;
    const top = line * LINE_PIXELS;
    if (top >= scrollTop && top + LINE_PIXELS <= scrollTop + clientHeight) return;
    this.#lines.style.height = `${(this.#root?.lines ?? 0) * LINE_PIXELS}px`;
    const above = isJump ? clientHeight / 2 : top < scrollTop ? 0 : clientHeight - LINE_PIXELS;
    this.element.scrollTop = top - above;
  }

  /** @param {KeyboardEvent} event */
  #onKey(event) {
    if (event.altKey || event.ctrlKey || event.metaKey || !/^(Arrow\w+|Page\w+|Home|End|Enter| )$/.test(event.key))
      return;
    event.preventDefault();
    // In turn, since a key may have to wait for its row.
    this.#keys = this.#keys.then(() => this.#press(event.key)).catch(this.#look.onError);
  }

  /** @param {string} key */
  async #press(key) {
    const root = this.#root;
    if (!root?.total) return;
    let cursor = this.#cursor;
    // A row that was folded away gives way to the one that holds it.
    for (let spot = cursor?.branch.parent; spot; spot = spot.branch.parent) {
      if (!spot.branch.open.has(spot.index)) cursor = spot;
    }
    const line = cursor ? cursor.branch.lineOf(cursor.index) : -1;
    const isOpen = cursor?.branch.open.has(cursor.index);
    if (cursor && (key === "Enter" || key === " " || key === (isOpen ? "ArrowLeft" : "ArrowRight"))) {
      return this.#toggle(cursor);
    }
    if (key === "ArrowLeft") return this.#pick(cursor?.branch.parent ?? cursor ?? root.spotAt(0));
    const page = Math.max(1, Math.floor(this.element.clientHeight / LINE_PIXELS) - 1);
    const move = { ArrowUp: -1, PageUp: -page, PageDown: page, Home: -Infinity, End: Infinity }[key] ?? 1;
    const spot = root.spotAt(Math.max(0, Math.min(root.lines - 1, line + move)));
    await spot.branch.fetch(spot.index);
    this.#pick(spot);
  }
}
