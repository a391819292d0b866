/** What the comparison of two dumps found. */

import { alertBanner, element, notes, statusBanner } from "./dom.js";
import { sourceLine } from "./dump_parts.js";
import { listed } from "./words.js";

/** @typedef {import("./dump_api.js").Compared} Compared */

export const STATUSES = {
  equal: "equal",
  rounding: "within rounding",
  first: "first",
  differs: "differ later",
  skipped: "no numbers",
  only_a: "only in A",
  only_b: "only in B",
};
const WAITING = {
  unchosen: [
    "Choose dump B",
    "B is the reference. To compare two steps or ranks of one dump, choose it on both sides.",
  ],
  comparing: ["Comparing…", "The result is kept, so this is done only once."],
};

/**
 * @param {Compared | keyof WAITING} compared
 * @param {() => void} onclick Goes to the first difference.
 */
export function compareVerdict(compared, onclick) {
  if (typeof compared === "string") return [statusBanner("", WAITING[compared][0], WAITING[compared][1])];
  if (compared.refusal) return [statusBanner("warning", "These dumps cannot be compared", compared.refusal)];
  const alone = Object.entries({ A: compared.only_in_a, B: compared.only_in_b }).flatMap(([side, { steps, ranks }]) =>
    Object.entries({ steps, ranks }).flatMap(([word, numbers]) =>
      numbers.length ? `Only ${side} has the ${word} ${listed(numbers)}.` : [],
    ),
  );
  return [finding(compared, onclick), notes("Not compared, or only in part", [...alone, ...compared.caveats])];
}

/**
 * @param {Compared} compared
 * @param {() => void} onclick
 */
function finding({ first, first_within_rounding, extent, code, caveats }, onclick) {
  if (!first) {
    const title = first_within_rounding
      ? "The dumps agree within rounding"
      : "The dumps agree in all that was compared";
    const rounding = first_within_rounding ? ` Rounding first shows in ${first_within_rounding}.` : "";
    return statusBanner(caveats.length ? "warning" : "healthy", title, extent + rounding);
  }
  const where = ` They part at step ${first.step} · rank ${first.rank} · `;
  const text = element(
    "div",
    {},
    element(
      "h2",
      {},
      element("span", { class: "badge" }, `Cause: ${first.cause}`),
      where,
      element("code", {}, first.name),
    ),
    element("p", {}, first.message, first.module ? ` The call is in the module ${first.module}.` : ""),
    sourceLine(first.source, code),
  );
  return alertBanner(text, "Show the call", onclick);
}
