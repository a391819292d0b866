/**
 * The plugin's routes and the shapes of their answers.
 *
 * @typedef {{id: string, ranks: number[], started_at: number}} RunEntry
 * @typedef {{kind: string, layer: string}} Place
 * @typedef {"NaN" | "Inf" | "-Inf"} NonFinite
 *
 * @typedef {object} Incident
 * @property {string} rule
 * @property {"error" | "warning"} severity
 * @property {number} step
 * @property {number} last_step
 * @property {number} rank
 * @property {string} phase
 * @property {string} name
 * @property {string} message
 * @property {string} advice
 * @property {{rule: string, step: number, phase: string, name: string, message: string}[]} effects
 * @property {[label: string, text: string][]} notes Its batch, last checkpoint and action.
 * @property {Place | null} place The row that shows it.
 *
 * @typedef {object} Run
 * @property {string} revision Changes when any file of the rank does.
 * @property {number} rank
 * @property {[number, number] | null} steps Of that rank.
 * @property {boolean | null} closed Null for msprobe's runs, which do not say.
 * @property {string[]} kinds
 * @property {Listed<Incident>} incidents Errors and then warnings, each earliest first.
 * @property {string[]} checked The built-in rules that ran.
 * @property {Record<string, string> | null} unchecked Why the others did not. Null where the run does not say.
 * @property {Listed<{rank: number, part: string, reason: string, first_step: number, last_step: number | null}>} gaps
 * @property {Listed<string>} problems
 *
 * @typedef {object} Heatmap
 * @property {string[]} ops
 * @property {string} op
 * @property {number} total
 * @property {number} matched
 * @property {{layer: string, folded: number}[]} rows
 * @property {{start: number, width: number, count: number}} columns
 * @property {(number | NonFinite | null)[][]} value
 * @property {(number | null)[][]} step
 * @property {(number | null)[][]} shade
 * @property {[number, number] | null} limits
 * @property {{step: number, row: number, layer: string}[]} marks
 *
 * @typedef {{step: number[], low: number[], high: number[], non_finite: Record<NonFinite, number[]>}} Line
 */

/**
 * @template T
 * @typedef {{first: T[], count: number}} Listed The start of a list that may be long.
 */

/**
 * @param {string} route
 * @param {Record<string, string | number | null | undefined>} [parameters] Those without a value are left out.
 * @returns {Promise<any>}
 */
export async function get(route, parameters = {}) {
  // Relative to this file, so that it holds under --path_prefix and behind a proxy.
  const url = new URL(`../${route}`, import.meta.url);
  for (const [name, value] of Object.entries(parameters)) {
    if (value != null) url.searchParams.set(name, String(value));
  }
  const response = await fetch(url).catch(() => {
    throw new Error("TensorBoard does not answer. Check that it is still running.");
  });
  if (response.ok) return response.json();
  if (response.status === 400) throw new Error((await response.json()).error);
  throw new Error(`TensorBoard answered with error ${response.status}; its console has the details.`);
}

/**
 * A route for one view's charts, asked again only when the question or the run has changed.
 * @param {string} route
 */
export function chartSource(route) {
  let question = "";
  /** @type {any} */
  let answer;
  /**
   * @param {import("./index.js").Context} context
   * @param {Record<string, string | null>} [own]
   */
  return async ({ run, selected }, own = {}) => {
    const [first, last] = selected.steps ?? [];
    const parameters = { run: selected.run, rank: run.rank, first, last, ...own };
    const next = JSON.stringify([run.revision, parameters]);
    if (next !== question) {
      answer = await get(route, parameters);
      question = next;
    }
    return answer;
  };
}
