/**
 * The shapes of the answers about runs, and the one way to ask for them. Those about dumps are in dump_api.js.
 *
 * @typedef {[first: number, last: number]} Range
 * @typedef {{id: string, ranks: number[], started_at: number}} RunEntry
 * @typedef {{logdir: string | null, runs: RunEntry[], dumps: {id: string, title: string}[]}} Listing
 * @typedef {{what: string, done: number, total: number}} Progress
 * @typedef {{kind: string, layer: string}} Place
 * @typedef {"NaN" | "Inf" | "-Inf"} NonFinite
 * @typedef {number | NonFinite | null} Reading
 * @typedef {{start: number, width: number, count: number}} Bins
 *
 * @typedef {object} Incident
 * @property {string} rule
 * @property {"error" | "warning"} severity
 * @property {number} step
 * @property {number} last_step
 * @property {number | null} found_step When it had become clear enough to report.
 * @property {number} rank
 * @property {string | null} host
 * @property {string} phase
 * @property {string} name
 * @property {string} message
 * @property {string} advice
 * @property {string | null} source
 * @property {{rule: string, step: number, phase: string, name: string, message: string}[]} effects
 * @property {[label: string, text: string][]} evidence
 * @property {[label: string, text: string][]} notes Its call, batch, last checkpoint and action.
 * @property {Place | null} place The row that shows it.
 * @property {{dump: string, step: number, rank: number, call: string | null} | null} call Where a dump shows it.
 *
 * @typedef {object} Run
 * @property {string} revision Changes when any of its files does.
 * @property {number} rank
 * @property {Range | null} steps Of that rank.
 * @property {Range | null} all_steps
 * @property {boolean | null} closed Null for msprobe's runs, which do not say.
 * @property {string | null} host
 * @property {number[]} restarts The first step of each launch after the first.
 * @property {string[]} endings Of the ranks that did not finish.
 * @property {string[]} kinds
 * @property {Progress | null} checking While the rules still run over stored rows.
 * @property {Listed<Incident>} incidents Errors and then warnings, each earliest first.
 * @property {string[]} checked The built-in rules that ran.
 * @property {Record<string, string> | null} unchecked Why the others did not. Null where the run does not say.
 * @property {Listed<{rank: number, part: string, reason: string, first_step: number, last_step: number | null}>} gaps
 * @property {Listed<string>} not_recorded The gaps and the absent ranks, in the report's words.
 * @property {Listed<string>} problems
 *
 * @typedef {object} HeatmapRow
 * @property {string} [layer] The most extreme of its layers; or else
 * @property {number} [rank] of its ranks.
 * @property {number} folded How many others it has.
 * @property {string | null} [module] The folded module that it stands for.
 * @property {string | null} [parent] The module that it can be folded into.
 *
 * @typedef {object} Heatmap
 * @property {string[]} ops
 * @property {string} op
 * @property {import("./selection.js").Selected["axes"]} axes
 * @property {number} total
 * @property {number} matched
 * @property {HeatmapRow[]} rows
 * @property {Bins} columns Of steps, or of indices into `ranks`.
 * @property {boolean} is_sampled Whether a column without a record repeats the one before it.
 * @property {number | null} depth
 * @property {number} deepest
 * @property {Reading[][]} value
 * @property {(number | null)[][]} step
 * @property {(number | null)[][]} shade From 0 to 1 between the `limits`.
 * @property {Range | null} limits
 * @property {string[]} [layers] Where a row has several,
 * @property {(number | null)[][]} [layer] with each cell's index into them.
 * @property {number[]} [ranks] Where an axis has them,
 * @property {(number | null)[][]} [rank] with each cell's own.
 * @property {number | null} [at_step]
 * @property {{step: number, row: number, layer: string | null, rank?: number}[]} marks Where incidents began.
 * @property {{step: number, row: number, layer: string | null, rank?: number, began: boolean, text: string}[]} anomalies
 *
 * @typedef {{step: number[], low: number[], high: number[], non_finite: Record<NonFinite, number[]>}} Line
 * @typedef {{kind: string, lines: Record<string, Line>}} Panel
 * @typedef {Record<"step" | "low" | "median" | "high" | "low_rank" | "high_rank", number[]>
 *   & {non_finite: {step: number, rank: number}[]}} Spread
 * @typedef {{columns: Bins, step: (number | null)[], edges: number[], counts: number[][], damaged: number[]}} Histograms
 * @typedef {{line: Line | null, spread: Spread | null, histograms: Histograms | null}} Tensor
 *
 * @typedef {object} Module
 * @property {string | null} module
 * @property {string | null} type
 * @property {{kind: string, of: "activation" | "parameter" | "buffer" | "module", layers: string[]}[]} tensors
 * @property {Record<string, string[]>} ops By kind.
 * @property {{module: string, place: Place}[]} modules Those near it that match.
 * @property {number} matched
 *
 * @typedef {object} Attention
 * @property {string | null} kind If null, there is nothing else.
 * @property {number} step
 * @property {number[]} steps
 * @property {string[]} modules
 * @property {number} matched
 * @property {number[]} heads Only -1 where they were not recorded apart.
 * @property {{op: string, value: Reading[][], limits: Range | null}[]} maps
 *
 * @typedef {object} Diff
 * @property {boolean} parted
 * @property {{step: number, rank: number, op: string} | null} first If not `parted`, it is within the tolerance.
 * @property {Place[] | null} places Of A and B.
 * @property {[sentence: string, values: string][]} verdict
 * @property {({step: number} & Record<"median" | "largest", number | "nan" | "inf">)[]} growth As in `diff --json`.
 * @property {string[]} extent
 * @property {Record<string, string[]>} caveats
 *
 * @typedef {Record<string, string | number | string[] | null | undefined>} Parameters
 */

/**
 * @template T
 * @typedef {{first: T[], count: number}} Listed The start of a list that may be long.
 */

/** After this, the server says how far it has come instead of answering. */
const WAIT_MS = 150;
const PAUSE_MS = 100;

/** The user has gone on to something else. */
export class Abandoned extends Error {}
/** The server cannot use a parameter. */
export class Refused extends Error {}

/** @type {Map<URL, Progress>} */
const waiting = new Map();
/** @type {(progress: Progress | undefined) => void} */
let onProgress = () => {};
let turn = 0;

/** @param {typeof onProgress} listener */
export function followProgress(listener) {
  onProgress = listener;
}

/** Ends the wait for every slow answer, but for those in the background. The server's work goes on. */
export function abandonSlowAnswers() {
  turn += 1;
}

/**
 * @param {string} route
 * @param {Parameters} [parameters] Those without a value are left out.
 * @param {{inBackground?: boolean}} [options] For a caller that shows by itself that it waits.
 * @returns {Promise<any>}
 */
export async function get(route, parameters = {}, { inBackground = false } = {}) {
  // Relative to this file, so that it holds under --path_prefix and behind a proxy.
  const url = new URL(`../${route}`, import.meta.url);
  for (const [name, values] of Object.entries({ ...parameters, wait: WAIT_MS })) {
    for (const value of [values ?? []].flat()) url.searchParams.append(name, String(value));
  }
  const askedIn = turn;
  try {
    for (;;) {
      const response = await ask(url);
      if (response.status === 200) return await response.json();
      const progress = await response.json();
      if (!inBackground && askedIn !== turn) throw new Abandoned();
      if (!inBackground) onProgress([...waiting.set(url, progress).values()][0]);
      await new Promise((resume) => setTimeout(resume, PAUSE_MS));
    }
  } finally {
    if (waiting.delete(url)) onProgress([...waiting.values()][0]);
  }
}

/** @param {URL} url */
async function ask(url) {
  const response = await fetch(url).catch(() => {
    throw new Error("TensorBoard does not answer. Check that it is still running.");
  });
  if (response.ok) return response;
  if (response.status === 400) throw new Refused((await response.json()).error);
  throw new Error(`TensorBoard answered with error ${response.status}; its console has the details.`);
}

/**
 * A route for one chart, asked again only when the question or the run has changed.
 * @param {string} route
 */
export function chartSource(route) {
  let question = "";
  /** @type {any} */
  let answer;
  /**
   * @param {Pick<import("./index.js").Context, "run" | "selected">} context
   * @param {Parameters} [own]
   */
  return async ({ run, selected }, own = {}) => {
    const [first, last] = selected.steps ?? [];
    const parameters = { run: selected.run, rank: run.rank, first, last, ...own };
    const next = JSON.stringify([run.revision, run.incidents.count, !run.checking, parameters]);
    if (next !== question) {
      answer = await get(route, parameters);
      question = next;
    }
    return answer;
  };
}
