/**
 * What the user is looking at. Views read it and change it, and never talk to each other.
 *
 * @typedef {object} Selected
 * @property {string | null} run
 * @property {number | null} rank
 * @property {string | null} kind
 * @property {string | null} op Null: the kind's first.
 * @property {"relative" | "log" | "raw"} scale
 * @property {string} search
 * @property {[number, number] | null} steps Null: all of them, however many arrive.
 * @property {import("./api.js").Place | null} place The layer whose chart is shown.
 * @property {number} jumps Rises each time that the heatmap should scroll to `place`.
 */

/** @type {Omit<Selected, "run" | "scale" | "jumps">} */
const UNCHOSEN = { rank: null, kind: null, op: null, search: "", steps: null, place: null };

export class Selection {
  /** @type {Readonly<Selected>} Replaced, never changed, so that its identity tells whether it is still current. */
  current = { ...UNCHOSEN, run: null, scale: "relative", jumps: 0 };
  /** @type {(() => void)[]} */
  #listeners = [];

  /** @param {() => void} listener */
  onChange(listener) {
    this.#listeners.push(listener);
  }

  /** @param {Partial<Selected>} changes */
  set(changes) {
    this.#assign(changes);
    this.#listeners.forEach((listener) => listener());
  }

  /** @param {string} run */
  openRun(run) {
    this.set({ ...UNCHOSEN, run });
  }

  /** @param {import("./api.js").Incident} incident */
  jumpTo(incident) {
    this.set(this.#showing(incident));
  }

  /**
   * Takes the newest run until the user picks one, and when theirs is gone.
   * @param {import("./api.js").RunEntry[]} runs
   */
  settleRun(runs) {
    const { run, rank } = this.current;
    const entry = runs.find(({ id }) => id === run);
    if (!entry || (rank !== null && !entry.ranks.includes(rank))) {
      this.#assign({ ...UNCHOSEN, run: (entry ?? runs[0]).id });
    }
  }

  /**
   * Opens a run on its first incident. One that arrives later leaves the selection alone.
   * @param {import("./api.js").Run} run
   */
  settleWithin(run) {
    if (run.kinds.some((kind) => kind === this.current.kind)) return;
    this.#assign({ kind: run.kinds[0] ?? null, op: null, place: null, rank: run.rank });
    const incident = run.incidents.first.find(({ place, rank }) => place && rank === run.rank);
    if (incident) this.#assign(this.#showing(incident));
  }

  /** @param {import("./api.js").Incident} incident */
  #showing({ rank, place }) {
    return { ...UNCHOSEN, rank, kind: place?.kind ?? null, place, jumps: this.current.jumps + 1 };
  }

  /** @param {Partial<Selected>} changes */
  #assign(changes) {
    this.current = { ...this.current, ...changes };
  }
}
