/** The verdict: each incident, or that there is none; what was checked; and what could not be recorded or read. */

import { changeDetector, element, notes, statusBanner } from "./dom.js";
import { incidentCard } from "./incident_card.js";
import { listed, whole } from "./words.js";

/** @typedef {import("./api.js").Run} Run */

/** Further incidents keep their evidence folded. */
const OPEN_CARDS = 2;

/**
 * @param {import("./selection.js").Selection} selection
 * @returns {import("./index.js").View}
 */
export function verdict(selection) {
  const [findings, caveats] = [element("div", { class: "incidents" }), element("div", { class: "incidents" })];
  const [findingsChanged, caveatsChanged] = [changeDetector(), changeDetector()];
  /** @type {ReturnType<typeof incidentCard>[]} */
  let cards = [];
  return {
    element: element("section", { class: "verdict", "aria-label": "Verdict" }, findings, caveats),
    update({ run }) {
      const { incidents, not_recorded, problems, endings, restarts, checked, unchecked } = run;
      // `last_step` grows with a running job, and a rebuilt alert would be announced again each time.
      const causes = incidents.first.map((incident) => ({ ...incident, last_step: null }));
      if (findingsChanged(incidents.count ? [causes, incidents.count] : noIncident(run))) {
        cards = incidents.first.map((incident, index) => incidentCard(incident, index < OPEN_CARDS, selection));
        const more = incidents.count - cards.length;
        findings.replaceChildren(
          ...(cards.length ? bySeverity(incidents.first, cards) : [statusBanner(...noIncident(run))]),
          more ? element("p", { class: "muted" }, `…and ${whole(more)} more: trainermon report lists all.`) : "",
        );
      }
      incidents.first.forEach(({ last_step }, index) => cards[index].lastsUntil(last_step));
      if (caveatsChanged(not_recorded, problems, endings, restarts, checked, unchecked)) {
        caveats.replaceChildren(
          notes("Could not be read", problems.first, problems.count),
          notes("Not recorded", not_recorded.first, not_recorded.count),
          notes("Did not finish", endings),
          restarts.length ? element("p", { class: "muted restarts" }, restartText(restarts)) : "",
          coverage(run),
        );
      }
    },
  };
}

/**
 * @param {import("./api.js").Incident[]} incidents
 * @param {{element: HTMLElement}[]} cards One for each.
 */
function bySeverity(incidents, cards) {
  return Object.entries({ error: "Errors", warning: "Warnings" }).flatMap(([severity, label]) => {
    const own = cards.filter((_, index) => incidents[index].severity === severity).map((card) => card.element);
    return own.length ? [element("div", { class: "incidents", role: "group", "aria-label": label }, ...own)] : [];
  });
}

/**
 * @param {Run} run
 * @returns {Parameters<typeof statusBanner>}
 */
function noIncident({ steps, checking, checked, unchecked, not_recorded, problems }) {
  if (!steps) return ["", "No steps yet", "This page fills in as soon as the job has written its first step."];
  if (checking) return ["", "Checking the stored rows…", "The charts can be used meanwhile."];
  const text = !unchecked
    ? "The run does not say which rules ran."
    : checked.length
      ? "None of the rules below found anything."
      : "No rule ran.";
  return !not_recorded.count && !problems.count && (checked.length || !unchecked)
    ? ["healthy", "Healthy: no incidents", text]
    : ["warning", "No incidents in what was recorded and could be read", text];
}

/** @param {Run} run */
function coverage({ checked, unchecked }) {
  if (!unchecked) return "";
  const rules = checked.map((rule) => element("li", {}, element("code", {}, rule)));
  const reasons = Object.entries(unchecked).map(([rule, why]) =>
    element("li", {}, element("code", {}, rule), `: ${why}`),
  );
  return element(
    "div",
    { class: "card coverage" },
    element("h3", {}, "Checked"),
    rules.length ? element("ul", { class: "chips", "aria-label": "Checked" }, ...rules) : element("p", {}, "Nothing."),
    reasons.length ? element("h3", {}, "Not checked") : "",
    reasons.length ? element("ul", { class: "muted", "aria-label": "Not checked" }, ...reasons) : "",
  );
}

/** @param {number[]} restarts */
function restartText(restarts) {
  return (
    `The job was started again at step ${listed(restarts)}. Steps that were run again replace the earlier ones, ` +
    "and their incidents: trainermon report --launch shows those."
  );
}
