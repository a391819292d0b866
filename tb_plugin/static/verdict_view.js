/** The verdict: each incident, or that there is none; what was checked; and what could not be recorded or read. */

import { changeDetector, element } from "./dom.js";
import { stepRange } from "./words.js";

/** @typedef {import("./api.js").Run} Run */

/**
 * @param {import("./selection.js").Selection} selection
 * @returns {import("./index.js").View}
 */
export function verdictView(selection) {
  const verdict = element("div", { class: "incidents" });
  const caveats = element("div");
  const [verdictChanged, caveatsChanged] = [changeDetector(), changeDetector()];
  /** @type {HTMLElement[]} */
  let lasting = [];
  return {
    element: element("section", { class: "verdict", "aria-label": "Verdict" }, verdict, caveats),
    update({ run }) {
      const { incidents, gaps, problems, checked, unchecked } = run;
      const complete = !gaps.count && !problems.count;
      // `last_step` grows with a running job, and a rebuilt alert would be announced again each time.
      const causes = incidents.first.map((incident) => ({ ...incident, last_step: null }));
      if (verdictChanged(causes, incidents.count, complete, !run.steps, checked)) {
        lasting = causes.map(() => element("span", { class: "muted", "aria-live": "off" }));
        const cards = incidents.first.map((incident, index) => card(incident, lasting[index], selection));
        const groups = cards.length ? bySeverity(incidents.first, cards) : [noIncident(run, complete)];
        verdict.replaceChildren(...groups, ...rest(incidents, "p"));
      }
      incidents.first.forEach(({ step, last_step }, index) => {
        lasting[index].textContent = last_step > step ? `seen until step ${last_step}` : "";
      });
      if (caveatsChanged(gaps, problems, checked, unchecked)) {
        caveats.replaceChildren(
          ...coverage(run),
          ...caveat("Not recorded", { ...gaps, first: gaps.first.map(gapText) }),
          ...caveat("Could not be read", problems),
        );
      }
    },
  };
}

/**
 * @param {import("./api.js").Incident[]} incidents
 * @param {HTMLElement[]} cards One for each.
 */
function bySeverity(incidents, cards) {
  return Object.entries({ error: "Errors", warning: "Warnings" }).flatMap(([severity, label]) => {
    const own = cards.filter((_, index) => incidents[index].severity === severity);
    return own.length ? [element("div", { class: "incidents", role: "group", "aria-label": label }, ...own)] : [];
  });
}

/**
 * @param {import("./api.js").Incident} incident
 * @param {HTMLElement} lasting
 * @param {import("./selection.js").Selection} selection
 */
function card(incident, lasting, selection) {
  const { rule, severity, step, rank, phase, name, message, advice, place, effects, notes } = incident;
  const badge = element("span", { class: "badge" }, `${severity === "error" ? "Error" : "Warning"}: ${rule}`);
  const where = ` Step ${step} · rank ${rank} · phase ${phase} · `;
  const heading = element("h2", {}, badge, where, element("code", {}, name || "the model"), " ", lasting);
  const account = element("p", {}, message, " ", element("span", { class: "muted" }, advice));
  const facts = [
    ...effects.map((effect) =>
      fact("Led to", `${effect.rule} in ${effect.name || "the model"} at step ${effect.step}`, effect.message),
    ),
    ...notes.map(([label, text]) => fact(label, text)),
  ];
  return element(
    "div",
    { class: `banner ${severity}`, role: "alert" },
    element("div", {}, heading, account, facts.length ? element("p", { class: "facts" }, ...facts) : ""),
    place ? element("button", { onclick: () => selection.jumpTo(incident) }, "Show in heatmap") : "",
  );
}

/**
 * @param {string} label
 * @param {string} text
 * @param {string} [title]
 */
function fact(label, text, title = "") {
  return element("span", { title }, element("span", { class: "muted" }, `${label}: `), text);
}

/** @param {Run} run */
function coverage({ checked, unchecked }) {
  if (!unchecked) return [];
  const reasons = Object.entries(unchecked);
  const names = reasons.map(([rule]) => rule).join(", ");
  const summary = `Rules checked: ${checked.length}. ${reasons.length ? `Not checked: ${names}` : ""}`;
  const lines = [`Checked: ${checked.join(", ") || "nothing"}`, ...reasons.map(([rule, why]) => `${rule}: ${why}`)];
  const items = element("ul", {}, ...lines.map((text) => element("li", {}, text)));
  return [element("details", { class: "coverage muted" }, element("summary", {}, summary), items)];
}

/**
 * @param {Run} run
 * @param {boolean} complete
 */
function noIncident(run, complete) {
  const checked = run.unchecked
    ? `Checked: ${run.checked.join(", ") || "nothing"}.`
    : "The run does not say which rules ran.";
  const [style, heading, text] = !run.steps
    ? ["", "No steps yet", "This page fills in as soon as the job has written its first step."]
    : complete && (run.checked.length || !run.unchecked)
      ? ["healthy", "Healthy: no incidents", checked]
      : ["warning", "No incidents in what was recorded and could be read", checked];
  const content = element("div", {}, element("h2", {}, heading), element("p", { class: "muted" }, text));
  return element("div", { class: `banner ${style}`, role: "status" }, content);
}

/** @param {Run["gaps"]["first"][number]} gap */
function gapText({ rank, part, reason, first_step, last_step }) {
  const when = last_step === null ? `from step ${first_step}` : stepRange(first_step, last_step);
  return `${part} on rank ${rank}, ${when}: ${reason}`;
}

/**
 * @param {string} title
 * @param {import("./api.js").Listed<string>} listed
 */
function caveat(title, listed) {
  if (!listed.count) return [];
  const items = element("ul", {}, ...listed.first.map((text) => element("li", {}, text)), ...rest(listed, "li"));
  const summary = element("summary", {}, `${title} (${listed.count})`);
  return [element("details", { class: "caveat", open: listed.count <= 3 }, summary, items)];
}

/**
 * @param {import("./api.js").Listed<unknown>} listed
 * @param {"p" | "li"} tag
 */
function rest({ first, count }, tag) {
  return count > first.length ? [element(tag, { class: "muted" }, `…and ${count - first.length} more.`)] : [];
}
