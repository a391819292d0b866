/** An incident in full, and in one line. */

import { changeDetector, element } from "./dom.js";
import { counted } from "./words.js";

/**
 * @typedef {import("./api.js").Incident} Incident
 * @typedef {import("./selection.js").Selection} Selection
 */

/** So few steps that each has a column of its own. */
const AROUND = { before: 30, after: 10 };

/**
 * @param {Incident} incident
 * @param {boolean} isOpen Whether its evidence shows.
 * @param {Selection} selection
 */
export function incidentCard(incident, isOpen, selection) {
  const { severity, step, found_step, host, message, advice, place, call, effects, evidence, notes } = incident;
  const lasting = element("span", { class: "muted", "aria-live": "off" });
  const followers = effects.map(({ rule, name, step }) => [
    "Led to",
    `${rule} in ${name || "the model"} at step ${step}`,
  ]);
  const found = (found_step ?? 0) > step ? [["Found", `at step ${found_step}, whose numbers these are`]] : [];
  const jump = (/** @type {"heatmap" | "layer" | "dumps"} */ view, /** @type {string} */ text) =>
    element("button", { onclick: () => selection.jumpTo(incident, view) }, text);
  const buttons = [
    ...(call ? [jump("dumps", "Show the call")] : []),
    ...(place ? [jump("heatmap", "Show in heatmap"), jump("layer", "Show the layer")] : []),
  ];
  buttons[0]?.classList.add("primary");
  const figures = evidence.map(([label, text]) =>
    element("li", {}, element("span", { class: "muted" }, label), " ", text),
  );
  const proof = element("ul", { class: "chips" }, ...figures);
  const card = element(
    "div",
    { class: `banner incident ${severity}`, role: "alert" },
    element("h2", {}, ...headline(incident), " ", lasting),
    element("p", { class: "cause-text" }, message),
    buttons.length ? element("div", { class: "toolbar" }, ...buttons) : "",
    facts([...(host ? [["Host", host]] : []), ...found, ...(advice ? [["Advice", advice]] : []), ...notes, ...followers]),
    evidence.length ? element("details", { open: isOpen }, element("summary", {}, "Evidence"), proof) : "",
  );
  return {
    element: card,
    /** @param {number} last */
    lastsUntil: (last) => (lasting.textContent = last > step ? `seen until step ${last}` : ""),
  };
}

/**
 * Keeps the verdict in sight above the views that do not show it.
 * @param {Selection} selection
 */
export function incidentStrip(selection) {
  const strip = element("div", { class: "verdict-strip" });
  const changed = changeDetector();
  return {
    element: strip,
    /** @param {import("./index.js").Context} context */
    update({ run: { incidents, problems }, selected: { step, rank } }) {
      const incident = incidents.first.find((one) => one.step === step && one.rank === rank) ?? incidents.first[0];
      if (!changed(incident && { ...incident, last_step: null }, problems.count)) return;
      const overview = element("button", { onclick: () => selection.set({ view: "overview" }) }, "Show which");
      const damage = `${counted(problems.count, "problem")} with the run's files. The charts show all the rest.`;
      strip.replaceChildren(
        incident ? oneLine(incident, selection) : "",
        problems.count ? element("div", { class: "banner warning" }, element("p", {}, damage), overview) : "",
      );
    },
  };
}

/**
 * @param {Incident} incident
 * @param {Selection} selection
 */
function oneLine(incident, selection) {
  const { severity, step, message, call } = incident;
  function zoom() {
    const { view, axes } = selection.current;
    selection.jumpTo(incident, view);
    selection.set({
      axes,
      only: axes === "layer-rank",
      steps: [Math.max(step - AROUND.before, 0), step + AROUND.after],
    });
  }
  return element(
    "div",
    { class: `banner ${severity}`, role: "note", "aria-label": "Incident" },
    element("p", { title: message }, element("b", {}, ...headline(incident)), " ", message),
    element("button", { onclick: zoom }, "Zoom to it"),
    call ? element("button", { onclick: () => selection.jumpTo(incident, "dumps") }, "Show the call") : "",
  );
}

/** @param {Incident} incident */
function headline({ rule, severity, step, rank, phase, name }) {
  const badge = element("span", { class: "badge" }, `${severity === "error" ? "Error" : "Warning"}: ${rule}`);
  return [badge, ` Step ${step} · rank ${rank} · phase ${phase} · `, element("code", {}, name || "the model")];
}

/** @param {string[][]} pairs Each a label and a text. */
function facts(pairs) {
  const terms = pairs.flatMap(([label, text], at) => [
    label === pairs[at - 1]?.[0] ? "" : element("dt", {}, label),
    element("dd", {}, text),
  ]);
  return pairs.length ? element("dl", {}, ...terms) : "";
}
