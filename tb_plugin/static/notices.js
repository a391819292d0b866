/** What the page says of itself: that it is loading, that there is nothing to show, or that something failed. */

import { Refused } from "./api.js";
import { changeDetector, element } from "./dom.js";

/** @param {import("./selection.js").Selection} selection */
export function notices(selection) {
  const [label, bar] = [element("span"), element("progress", { "aria-label": "Progress" })];
  const loading = element("div", { class: "loading", hidden: true }, label, bar);
  const [failure, lost] = [1, 2].map(() => element("div", { class: "failure", role: "status" }));
  const nothing = element("div", { class: "notice", role: "status" });
  const [failureChanged, nothingChanged] = [changeDetector(), changeDetector()];
  selection.onChange(() => lost.replaceChildren());
  return {
    element: element("div", { class: "notices" }, failure, lost, loading, nothing),
    /** @param {import("./api.js").Progress | undefined} progress */
    progress(progress) {
      loading.hidden = !progress;
      if (!progress) return;
      const share = progress.done / progress.total;
      label.textContent = `${progress.what}…${progress.total ? ` ${Math.floor(100 * share)}%` : ""}`;
      if (progress.total) bar.value = share;
      else bar.removeAttribute("value");
    },
    /** @param {Error} error */
    failed(error) {
      // A fault of the page itself belongs in the console too.
      if (error instanceof TypeError || error instanceof ReferenceError) reportError(error);
      if (!failureChanged(error.message)) return;
      const { view, run } = selection.current;
      const reset = element("button", { onclick: () => selection.replace({ view, run }) }, "Reset the selection");
      failure.replaceChildren(error.message, " ", error instanceof Refused ? reset : "Trying again in a moment.");
    },
    recovered() {
      if (failureChanged(null)) failure.replaceChildren();
    },
    /** @param {string | null} run */
    lostRun(run) {
      if (run !== null) lost.textContent = `There is no run ${run} in this log directory. This is the newest one.`;
    },
    /**
     * Says so, and tells, if a view has nothing to show.
     * @param {import("./api.js").Listing} listing
     * @param {boolean} needsRun
     */
    nothingIn({ logdir, runs, dumps }, needsRun) {
      const isEmpty = logdir === null || (needsRun && !runs.length);
      if (nothingChanged(isEmpty, dumps.length > 0)) {
        nothing.replaceChildren(...(isEmpty ? nothingFound(logdir, dumps.length > 0) : []));
      }
      return isEmpty;
    },
  };
}

/**
 * @param {string | null} logdir
 * @param {boolean} hasDumps
 */
function nothingFound(logdir, hasDumps) {
  if (logdir === null) {
    return [element("h2", {}, "TrainerMon reads a local directory"), "Start TensorBoard with --logdir DIR."];
  }
  const what = hasDumps ? " holds only dumps: see Dumps and Compare." : " holds no output of TrainerMon or msprobe.";
  return [
    element("h2", {}, "No monitor output yet"),
    element("p", {}, element("code", {}, logdir), what),
    element("p", {}, "Point --logdir at a monitor_output directory or above it, or add this to your training script:"),
    element("pre", {}, "from monitor import TrainerMon\n\nTrainerMon().monitor(model, optimizer)"),
    element("p", {}, "This page fills in as soon as the job writes."),
  ];
}
