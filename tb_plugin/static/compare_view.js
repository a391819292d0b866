/** Two runs, or two dumps. */

import { element } from "./dom.js";
import { dumpCompareView } from "./dump_compare_view.js";
import { runCompareView } from "./run_compare_view.js";

/**
 * @param {import("./selection.js").Selection} selection
 * @returns {import("./index.js").View}
 */
export function compareView(selection) {
  const views = { runs: runCompareView(selection), dumps: dumpCompareView(selection) };
  const buttons = {
    runs: element("button", { onclick: () => selection.set({ compare: "runs" }) }, "Two runs"),
    dumps: element("button", { onclick: () => selection.set({ compare: "dumps" }) }, "Two dumps"),
  };
  const choice = element(
    "div",
    { class: "choice", role: "group", "aria-label": "Compare" },
    buttons.runs,
    buttons.dumps,
  );

  /** @param {import("./api.js").Listing} listing */
  function subject({ runs, dumps }) {
    if (!runs.length) return "dumps";
    return selection.current.compare ?? (runs.length < 2 && dumps.length > 1 ? "dumps" : "runs");
  }

  return {
    element: element("div", { class: "column" }, choice, views.runs.element, views.dumps.element),
    needsNoRun: (listing) => subject(listing) === "dumps",
    update(context) {
      const chosen = subject(context);
      for (const name of /** @type {const} */ (["runs", "dumps"])) {
        views[name].element.hidden = name !== chosen;
        buttons[name].ariaPressed = String(name === chosen);
      }
      buttons.runs.disabled = !context.runs.length;
      return views[chosen].update(context);
    },
  };
}
