/**
 * The shapes of the dump routes' answers.
 *
 * @typedef {import("./api.js").NonFinite} NonFinite
 * @typedef {number | NonFinite | null} Figure
 * @typedef {{dump: string, step: number, rank: number}} Part One step of one rank.
 *
 * @typedef {object} Dump
 * @property {number[]} steps
 * @property {number[]} ranks Of that step.
 * @property {number} step
 * @property {number} rank
 * @property {string} revision
 * @property {string | null} error Why this step of this rank cannot be read.
 * @property {string} task
 * @property {string} level
 * @property {number} entries
 * @property {Partial<Record<NonFinite, number>>} non_finite How many entries have each as their worst.
 * @property {string | null} origin The call that first makes NaN or Inf in this step of this rank.
 * @property {string | null} first The first row of the tree.
 * @property {string[]} caveats
 * @property {CheckSummary | null} [check] Null where `trainermon check` has left no results.
 *
 * @typedef {"pass" | "warning" | "error" | "skipped"} CheckStatus
 * @typedef {object} CheckSummary Of all steps and ranks.
 * @property {Partial<Record<CheckStatus, number>>} counts
 * @property {{name: string, status: CheckStatus, step: number, rank: number}[]} failing The first ones.
 * @property {string | null} damage
 * @property {boolean} is_stale
 *
 * @typedef {{status: CheckStatus, message: string, generated: boolean, outputs: {index: number, status: CheckStatus,
 *   standard: string, reference_dtype: string, measures: Record<string, number | string>}[]}} CheckVerdict
 *
 * @typedef {object} DumpVerdict
 * @property {(import("./api.js").Incident & {code: string, evidence: any})[]} incidents
 * @property {string | null} checked
 * @property {string | null} refusal Why nothing could be checked.
 * @property {string[]} damage
 * @property {number} damage_count
 *
 * @typedef {{dtype: string, shape: number[], holds: NonFinite | null}
 *   & Record<"min" | "max" | "mean" | "norm" | "nans" | "infs", Figure>} Statistics
 *
 * @typedef {object} CallRow
 * @property {string} name
 * @property {number | null} position Null for a parent that has no entry.
 * @property {string} label
 * @property {string | null} class Of a module.
 * @property {"forward" | "backward" | "parameters_grad" | "debug" | ""} direction
 * @property {number} number
 * @property {string | null} module
 * @property {string | null} source
 * @property {number} children
 * @property {NonFinite | null} holds The worst in any of its tensors.
 * @property {NonFinite | null} within The worst in the calls inside it.
 * @property {boolean} is_origin
 * @property {boolean} is_damaged
 * @property {CheckStatus | null} check_status
 * @property {Statistics | null} output Its worst, or else its first.
 *
 * @typedef {object} Slot
 * @property {string} slot
 * @property {"input" | "output" | "parameters"} side
 * @property {string | null} value Of what is no tensor.
 * @property {(Statistics & {weight: string | null, checksum: string | null, placements: string | null,
 *   requires_grad: boolean, is_stored: boolean}) | null} tensor
 *
 * @typedef {{place: string, function: string, code: string, is_framework: boolean}} Frame
 * @typedef {CallRow & {ancestors: string[], related: {name: string, direction: CallRow["direction"]}[], slots: Slot[],
 *   slot_count: number, code: string, stack: Frame[], is_recompute: boolean, raised: string | null,
 *   cause: string | null, check: CheckVerdict | null}} Call
 *
 * @typedef {object} StoredTensor
 * @property {string | null} damage With it, there is nothing else.
 * @property {number} size
 * @property {number[]} shape
 * @property {boolean} is_complex
 * @property {Record<NonFinite | "zero", number>} counts
 * @property {number[] | null} first_non_finite
 * @property {{edges: number[], counts: number[]}} by_value
 * @property {{exponent: number, counts: number[]}} by_magnitude The first bin begins at two to that power.
 * @property {number[]} corner The index of the slice's first value.
 * @property {(number | string)[][]} values
 *
 * @typedef {object} PairRow Two aligned calls.
 * @property {number} index
 * @property {string | null} a
 * @property {string | null} b
 * @property {string | null} module
 * @property {"equal" | "rounding" | "first" | "differs" | "skipped" | "only_a" | "only_b"} status
 * @property {Figure} relative Of its outputs.
 * @property {{a: string, b: string, is_blamed: boolean, differs: boolean, relative: Figure, cosine: Figure,
 *   max_error: Figure}[]} tensors
 *
 * @typedef {object} Compared Also a `Page` of `PairRow`, and what `trainermon compare --json` prints.
 * @property {string | null} refusal With it, there is nothing else.
 * @property {{name: string, name_b: string, step: number, rank: number, cause: string, message: string,
 *   module: string | null, source: string | null} | null} first
 * @property {string | null} first_within_rounding
 * @property {number | null} first_index
 * @property {string} code
 * @property {string} extent
 * @property {{step: number, rank: number}[]} places Whose calls are listed, of A and of B.
 * @property {Partial<Record<PairRow["status"], number>>} counts
 * @property {{steps: number[], ranks: number[]}} only_in_a
 * @property {{steps: number[], ranks: number[]}} only_in_b
 * @property {string[]} caveats
 */

/**
 * @template Row
 * @typedef {{total: number, start: number, rows: Row[]}} Page
 */

import { get } from "./api.js";

const MAX_ROWS = 1000;

/**
 * Every row of a route that answers in pages.
 * @param {string} route
 * @param {Record<string, string | number | null>} parameters
 */
export async function allRows(route, parameters) {
  const rows = [];
  for (;;) {
    /** @type {Page<any>} */
    const page = await get(route, { ...parameters, start: rows.length, count: MAX_ROWS });
    rows.push(...page.rows);
    if (!page.rows.length || rows.length >= page.total) return rows;
  }
}
