/** The rows under one parent of a tree that is fetched a page at a time, and the branches that are open among them. */

const PAGE_ROWS = 100;

/**
 * @template Row
 * @typedef {object} Source
 * @property {(parent: Row | null, page: {start: number} | {around: string}) => Promise<import("./dump_api.js").Page<Row>>} load
 * @property {(row: Row) => string} key
 */

/**
 * @template Row
 * @typedef {{branch: Branch<Row>, index: number, level: number}} Spot
 */

/** @template Row */
export class Branch {
  total = 0;
  /** @type {Map<number, Row>} */
  rows = new Map();
  /** @type {Map<number, Branch<Row>>} By the index of their row. */
  open = new Map();
  /** @type {Map<number, Promise<void>>} */
  #pages = new Map();

  /**
   * @param {Source<Row>} source
   * @param {Spot<Row> | null} [parent]
   */
  constructor(source, parent = null) {
    this.source = source;
    this.parent = parent;
    this.level = (parent?.level ?? 0) + 1;
  }

  /** @returns {number} How many lines it takes. */
  get lines() {
    return [...this.open.values()].reduce((sum, branch) => sum + branch.lines, this.total);
  }

  /**
   * @param {number} line From its own first.
   * @returns {Spot<Row>}
   */
  spotAt(line) {
    let inner = 0;
    for (const [index, branch] of [...this.open].sort(([a], [b]) => a - b)) {
      if (line <= index + inner) break;
      if (line <= index + inner + branch.lines) return branch.spotAt(line - index - inner - 1);
      inner += branch.lines;
    }
    return { branch: this, index: line - inner, level: this.level };
  }

  /**
   * @param {number} index
   * @returns {number} From the first line of the whole tree.
   */
  lineOf(index) {
    const before = [...this.open].reduce((sum, [at, branch]) => sum + (at < index ? branch.lines : 0), index);
    return before + (this.parent ? this.parent.branch.lineOf(this.parent.index) + 1 : 0);
  }

  /**
   * Fetches the page that holds the row, once.
   * @param {number} index
   */
  async fetch(index) {
    if (this.rows.has(index)) return;
    const start = index - (index % PAGE_ROWS);
    if (!this.#pages.has(start)) this.#pages.set(start, this.#load({ start }));
    await this.#pages.get(start)?.catch((error) => {
      this.#pages.delete(start);
      throw error;
    });
  }

  /**
   * @param {string} key
   * @returns {Promise<number | undefined>} The index of its row.
   */
  async find(key) {
    const known = () => [...this.rows].find(([, row]) => this.source.key(row) === key)?.[0];
    if (known() === undefined) await this.#load({ around: key });
    return known();
  }

  /** @param {number} index */
  async expand(index) {
    const branch = this.open.get(index) ?? new Branch(this.source, { branch: this, index, level: this.level });
    await branch.fetch(0);
    this.open.set(index, branch);
    return branch;
  }

  /**
   * Opens the rows that have the keys of those open in another branch, such as the same one in an earlier step.
   * @param {Branch<Row>} other
   */
  async expandLike(other) {
    const alike = [...other.open].map(async ([at, inner]) => {
      const index = await this.find(other.source.key(/** @type {Row} */ (other.rows.get(at))));
      if (index !== undefined) await (await this.expand(index)).expandLike(inner);
    });
    await Promise.all(alike);
  }

  /** @param {{start: number} | {around: string}} wanted */
  async #load(wanted) {
    const page = await this.source.load(this.parent?.branch.rows.get(this.parent.index) ?? null, wanted);
    this.total = page.total;
    page.rows.forEach((row, offset) => this.rows.set(page.start + offset, row));
  }
}
