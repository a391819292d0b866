/** The tabs of the views, and what they share: the run, the rank, the step and the zoom. */

import { numberBox, picker, plainOptions } from "./controls.js";
import { element } from "./dom.js";
import { counted, runTitle, stepRange } from "./words.js";

/** @type {Record<string, number>} */
const MOVES = { ArrowRight: 1, ArrowLeft: -1 };

/**
 * @param {import("./selection.js").Selection} selection
 * @param {string[]} views
 */
export function header(selection, views) {
  const tabs = views.map((view) => {
    const onclick = () => selection.set({ view: /** @type {any} */ (view), jumps: selection.current.jumps + 1 });
    const attributes = { id: `tab-${view}`, role: "tab", "aria-controls": "view", onclick };
    return element("button", attributes, view[0].toUpperCase() + view.slice(1));
  });
  /** @param {KeyboardEvent} event */
  function onkeydown({ key, target, altKey }) {
    if (!(key in MOVES) || altKey) return;
    const tab = tabs.at((tabs.findIndex((one) => one === target) + MOVES[key]) % tabs.length);
    tab?.focus();
    tab?.click();
  }
  const count = element("span", { class: "badge", hidden: true });
  tabs[0].append(count);

  /** @type {import("./api.js").Range} */
  let shown = [0, 0];
  /** @type {import("./api.js").Range} */
  let all = [0, 0];
  const within = (/** @type {number} */ step) => Math.min(Math.max(step, all[0]), all[1]);
  // An end that is passed gives way, so that a range can be typed from left to right.
  const zoomFrom = (/** @type {number} */ from) =>
    selection.set({ steps: [from, from <= shown[1] ? shown[1] : all[1]] });
  const zoomTo = (/** @type {number} */ to) => selection.set({ steps: [to >= shown[0] ? shown[0] : all[0], to] });
  const run = picker("Run", (id) => selection.openRun(id));
  const rank = picker("Rank", (value) => selection.set({ rank: Number(value) }));
  const step = numberBox("Step", (value) => selection.set({ step: value === null ? null : within(value) }));
  const first = numberBox("Zoom from", (value) => zoomFrom(within(value ?? 0)));
  const last = numberBox("to", (value) => zoomTo(within(value ?? Infinity)), "Zoom to");
  const reset = element("button", { onclick: () => selection.set({ steps: null, ranks: null }) }, "Reset zoom");
  const state = element("span", { class: "muted state" });
  const ofRun = element("div", { class: "toolbar" }, ...[rank, step, first, last].map((one) => one.element), reset);
  const pickers = element("div", { class: "toolbar", hidden: true }, run.element, ofRun, state);

  return {
    element: element(
      "header",
      {},
      element("div", { role: "tablist", "aria-label": "Views", onkeydown }, ...tabs),
      pickers,
    ),
    /**
     * @param {import("./api.js").Listing} listing
     * @param {import("./selection.js").Selected} selected
     * @param {import("./api.js").Run | null} opened
     * @param {boolean} needsRun
     */
    update({ runs }, selected, opened, needsRun) {
      tabs.forEach((tab, index) => {
        tab.ariaSelected = String(views[index] === selected.view);
        tab.tabIndex = views[index] === selected.view ? 0 : -1;
      });
      const incidents = opened?.incidents;
      count.hidden = !incidents?.count;
      count.className = `badge ${incidents?.first[0]?.severity}`;
      [count.textContent, count.title] = [`${incidents?.count}`, counted(incidents?.count ?? 0, "incident")];
      pickers.hidden = !needsRun || !runs.length;
      run.show(
        runs.map((entry) => [entry.id, runTitle(entry)]),
        selected.run ?? "",
      );
      ofRun.hidden = !opened;
      const ending = opened?.closed ? " · finished" : opened?.closed === false ? " · still running, or killed" : "";
      state.textContent = opened?.steps ? `Recorded ${stepRange(...opened.steps)}${ending}` : "";
      if (!opened) return;
      const ranks = runs.find(({ id }) => id === selected.run)?.ranks ?? [];
      rank.show(plainOptions(ranks), `${selected.rank}`);
      all = opened.all_steps ?? [0, 0];
      shown = selected.steps ?? all;
      step.show(selected.step);
      first.show(selected.steps?.[0] ?? null, shown[0]);
      last.show(selected.steps?.[1] ?? null, shown[1]);
      reset.disabled = !selected.steps && !selected.ranks;
    },
  };
}
