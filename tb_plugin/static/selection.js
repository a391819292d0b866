/**
 * What the user is looking at. Views read it and change it, and never talk to each other.
 *
 * @typedef {import("./api.js").Range} Range
 * @typedef {Pick<import("./api.js").Incident, "step" | "rank" | "place" | "call">} Target
 *
 * @typedef {object} Selected
 * @property {"overview" | "heatmap" | "layer" | "attention" | "dumps" | "compare" | null} view
 * @property {string | null} run
 * @property {number | null} rank
 * @property {number | null} step
 * @property {import("./api.js").Place | null} place The layer.
 * @property {Range | null} steps The zoom. Null: all of them, however many arrive.
 * @property {Range | null} ranks The zoom of an axis of ranks.
 * @property {string | null} kind Of the heatmap, as are the eight that follow.
 * @property {string | null} op Null: the kind's first.
 * @property {"relative" | "log" | "raw"} scale
 * @property {"layer-step" | "rank-step" | "layer-rank"} axes
 * @property {boolean} only Whether what has no axis is the chosen layer or step, instead of the most extreme.
 * @property {string} search
 * @property {number} depth At which modules are folded. 0: as deep as fits.
 * @property {string[]} opened
 * @property {string[]} closed
 * @property {string | null} statistic Of the Layer view. Null: that of the heatmap.
 * @property {string} moduleSearch
 * @property {string} headSearch
 * @property {"runs" | "dumps" | null} compare
 * @property {string | null} otherRun
 * @property {string | null} rtol
 * @property {string | null} dump
 * @property {string | null} call
 * @property {string} callSearch
 * @property {string | null} otherDump
 * @property {number | null} stepA What is compared of two dumps. Null: all.
 * @property {number | null} rankA
 * @property {number | null} stepB
 * @property {number | null} rankB
 * @property {number} jumps Rises each time that a list should scroll to `place`.
 */

/** What means nothing in another run. */
const OF_A_RUN = {
  ...{ rank: null, step: null, place: null, steps: null, ranks: null, kind: null, op: null, statistic: null },
  ...{ search: "", moduleSearch: "", headSearch: "", depth: 0, opened: [], closed: [], only: false },
  ...{ axes: /** @type {const} */ ("layer-step"), dump: null, call: null, callSearch: "" },
};

/** @type {Readonly<Selected>} */
export const UNCHOSEN = {
  ...{ view: null, run: null, ...OF_A_RUN, scale: "relative", compare: null, otherRun: null, rtol: null },
  ...{ otherDump: null, stepA: null, rankA: null, stepB: null, rankB: null, jumps: 0 },
};

export class Selection {
  /** Replaced, never changed, so that its identity tells whether it is still current. */
  current = UNCHOSEN;
  /** @type {(() => void)[]} */
  #listeners = [];

  get isZoomed() {
    return Boolean(this.current.steps ?? this.current.ranks);
  }

  /** @param {() => void} listener */
  onChange(listener) {
    this.#listeners.push(listener);
  }

  /** @param {Partial<Selected>} changes */
  set(changes) {
    this.#assign(changes);
    this.#listeners.forEach((listener) => listener());
  }

  /** @param {Partial<Selected>} whole What it leaves out is unchosen. */
  replace(whole) {
    this.set({ ...UNCHOSEN, ...whole, jumps: this.current.jumps + 1 });
  }

  /** @param {string} run */
  openRun(run) {
    this.set({ ...OF_A_RUN, run });
  }

  /**
   * @param {Target} incident
   * @param {Selected["view"]} view
   */
  jumpTo(incident, view) {
    const dump = this.current.dump;
    this.set({ ...OF_A_RUN, dump, ...this.#showing(incident), ...(view === "dumps" && incident.call), view });
  }

  /**
   * Takes the newest run until the user picks one, and when theirs is gone.
   * @param {import("./api.js").Listing} listing
   * @returns {string | null} The run that is gone.
   */
  settleRun({ runs, dumps }) {
    const { view, run } = this.current;
    this.#assign({ view: view ?? (runs.length || !dumps.length ? "overview" : "dumps") });
    // A colleague's log directory may lie above or below ours.
    const ownName = (/** @type {string | null} */ id) => id?.split("/").at(-1);
    const entry = runs.find(({ id }) => id === run) ?? runs.find(({ id }) => ownName(id) === ownName(run));
    if (!runs.length) return null;
    this.#assign(entry ? { run: entry.id } : { ...(run === null ? {} : OF_A_RUN), run: runs[0].id });
    return entry ? null : run;
  }

  /**
   * Opens a run on its first incident. One that arrives later leaves the selection alone.
   * @param {import("./api.js").Run} run
   */
  settleWithin({ kinds, rank, incidents, checking }) {
    const { kind, step } = this.current;
    const place = kinds.includes(this.current.place?.kind ?? "") ? this.current.place : null;
    this.#assign({ rank, place });
    if (kinds.includes(kind ?? "")) return;
    this.#assign({ kind: place?.kind ?? kinds[0] ?? null, op: null });
    const incident = incidents.first.find((one) => one.rank === rank);
    if (incident && !place && step === null && !checking) this.#assign(this.#showing(incident));
  }

  /** @param {Target} incident */
  #showing({ rank, step, place, call }) {
    const { kind, jumps } = this.current;
    const inDump = call?.step === step ? { dump: call.dump, call: call.call } : {};
    return { rank, step, kind: place?.kind ?? kind, place, ...inDump, jumps: jumps + 1 };
  }

  /** @param {Partial<Selected>} changes */
  #assign(changes) {
    this.current = { ...this.current, ...changes };
  }
}

/**
 * The dump that lies nearest to a run, unless it lies nearer to another's output.
 * @param {import("./api.js").Listing} listing
 * @param {string | null} run
 */
export function dumpOfRun({ runs, dumps }, run) {
  const shared = (/** @type {string} */ a, /** @type {string} */ b) => {
    const folders = b.split("/");
    return a.split("/").findIndex((folder, at, all) => folder !== folders[at] || at === all.length - 1);
  };
  const own = dumps.filter(({ id }) => runs.every((other) => shared(other.id, id) <= shared(run ?? "", id)));
  return own.sort((a, b) => shared(run ?? "", b.id) - shared(run ?? "", a.id)).at(0);
}
