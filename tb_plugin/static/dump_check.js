/** What `trainermon check` found: in the whole dump, on a row of the tree, and beside a call. */

import { changeDetector, element, statusBanner } from "./dom.js";
import { figure, heading, table } from "./dump_parts.js";
import { counted, whole } from "./words.js";

/**
 * @typedef {import("./dump_api.js").CheckSummary} CheckSummary
 * @typedef {import("./dump_api.js").CheckStatus} CheckStatus
 */

const WORDS = { pass: "passed", warning: "doubtful", error: "wrong", skipped: "not checked" };
const MEASURES = { excess: "Error / bound", max_error: "Largest error", max_ulp: "Largest ULPs" };

/** @param {CheckStatus | null} status */
export function checkMark(status) {
  if (status !== "error" && status !== "warning") return "";
  return element("span", { class: `mark-check-${status}`, title: "Against its CPU reference" }, WORDS[status]);
}

/** @param {(call: CheckSummary["failing"][number]) => void} onShow */
export function checkBanner(onShow) {
  const root = element("section", { class: "dump-verdict dump-check", "aria-label": "Accuracy check", hidden: true });
  const changed = changeDetector();
  return {
    element: root,
    /** @param {CheckSummary | null | undefined} summary */
    show(summary) {
      if (!changed(summary ?? null)) return;
      root.hidden = !summary;
      root.replaceChildren(summary ? banner(summary, onShow) : "");
    },
  };
}

/**
 * @param {CheckSummary} summary
 * @param {(call: CheckSummary["failing"][number]) => void} onShow
 */
function banner({ counts, failing, damage, is_stale }, onShow) {
  if (is_stale) return statusBanner("warning", "The accuracy check is older than this dump", "Check it again.");
  const { pass = 0, warning = 0, error = 0, skipped = 0 } = counts;
  const title = `Accuracy check: ${counted(error, "wrong call")}, ${whole(warning)} doubtful`;
  const text = `${whole(pass)} passed and ${whole(skipped)} were skipped. ${damage ?? ""}`;
  const made = statusBanner(error ? "error" : warning || damage || !pass ? "warning" : "healthy", title, text);
  const buttons = failing.map((call) =>
    element(
      "button",
      { onclick: () => onShow(call), title: `Step ${call.step}, rank ${call.rank}` },
      call.name,
      checkMark(call.status),
    ),
  );
  const more = error + warning - failing.length;
  made.firstElementChild?.append(element("p", {}, ...buttons, ...(more > 0 ? [`and ${whole(more)} more`] : [])));
  return made;
}

/** @param {import("./dump_api.js").CheckVerdict | null} verdict */
export function checkPart(verdict) {
  if (!verdict) return [];
  const { status, message, generated, outputs } = verdict;
  const rows = outputs.map((output) =>
    element(
      "tr",
      {},
      element("th", { scope: "row" }, `output ${output.index}`),
      element("td", { class: "value" }, `${output.standard}, in ${output.reference_dtype}`, checkMark(output.status)),
      ...Object.keys(MEASURES).map((key) => element("td", {}, figure(output.measures[key], 3))),
    ),
  );
  const rerun = "The dump holds only its statistics, so it ran again with generated inputs.";
  return [
    heading(`Against the CPU reference: ${WORDS[status]}`),
    element("p", { class: status === "error" ? "cause" : "muted" }, message),
    rows.length ? table("Against the CPU reference", ["Result", "Standard", ...Object.values(MEASURES)], rows) : "",
    generated ? element("p", { class: "muted hint" }, rerun) : "",
  ];
}
