/** Which run, rank and steps are shown, and how far the run has come. */

import { element, picker } from "./dom.js";
import { moment, stepRange } from "./words.js";

/**
 * @param {import("./selection.js").Selection} selection
 * @returns {import("./index.js").View}
 */
export function pickersView(selection) {
  const runPicker = picker("Run", (id) => selection.openRun(id));
  const rankPicker = picker("Rank", (rank) => selection.set({ rank: Number(rank) }));
  const progress = element("span", { class: "muted" });
  const reset = element("button", { class: "reset", onclick: () => selection.set({ steps: null }) });
  return {
    element: element("header", { class: "toolbar" }, runPicker.element, rankPicker.element, progress, reset),
    update({ runs, run, selected }) {
      const ranks = runs.find(({ id }) => id === selected.run)?.ranks ?? [];
      runPicker.show(runs.map(({ id, started_at }) => [id, `${id} · ${moment(started_at)}`]), selected.run ?? "");
      rankPicker.show(ranks.map((rank) => [String(rank), String(rank)]), String(run.rank));
      const state = run.closed === null ? "" : run.closed ? " · finished" : " · still running, or killed";
      progress.textContent = run.steps ? `Recorded ${stepRange(...run.steps)}${state}` : "";
      reset.hidden = !selected.steps;
      reset.textContent = selected.steps ? `Reset zoom (${stepRange(...selected.steps)})` : "";
    },
  };
}
