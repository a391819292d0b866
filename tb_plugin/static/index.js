/** The entry point that TensorBoard calls. It keeps the views in step with the selection and with a running job. */

import { get } from "./api.js";
import { element } from "./dom.js";
import { heatmapView } from "./heatmap_view.js";
import { layerView } from "./layer_view.js";
import { pickersView } from "./pickers_view.js";
import { loadPlotly } from "./plot.js";
import { Selection } from "./selection.js";
import { followTheme } from "./theme.js";
import { verdictView } from "./verdict_view.js";

/**
 * @typedef {object} Context What every view draws from.
 * @property {import("./api.js").RunEntry[]} runs
 * @property {import("./api.js").Run} run
 * @property {import("./selection.js").Selected} selected
 * @property {[number, number]} range The step axis that all charts share.
 *
 * @typedef {object} View
 * @property {HTMLElement} element
 * @property {(context: Context) => void | Promise<void>} update Called often; it redraws only what has changed.
 */

const POLL_MS = 3000;

export async function render() {
  document.documentElement.lang = "en";
  document.head.append(element("link", { rel: "stylesheet", href: new URL("page.css", import.meta.url).href }));

  const selection = new Selection();
  const summary = [pickersView(selection), verdictView(selection)];
  const charts = [heatmapView(selection), layerView(selection)];
  const notice = element("div", { class: "notice", role: "status" });
  const chartArea = element("div", { class: "charts" }, ...charts.map((view) => view.element));
  const page = element("main", { hidden: true }, ...summary.map((view) => view.element), chartArea);
  document.body.append(notice, page);

  /** @param {(string | Node)[]} content */
  const tell = (...content) => notice.replaceChildren(...content);
  tell(element("h2", {}, "Reading the run…"), "The first look at a long run reads all of its files.");

  async function update() {
    const { logdir, runs } = await get("runs");
    if (!runs.length) {
      page.hidden = true;
      return tell(...nothingFound(logdir));
    }
    selection.settleRun(runs);
    const asked = selection.current;
    const [run] = await Promise.all([get("run", { run: asked.run, rank: asked.rank }), loadPlotly()]);
    if (selection.current !== asked) return; // another update is waiting
    selection.settleWithin(run);
    const selected = selection.current;
    const context = { runs, run, selected, range: axisRange(selected.steps ?? run.steps ?? [0, 1]) };
    tell();
    page.hidden = false;
    chartArea.hidden = !selected.kind;
    await Promise.all([...summary, ...(selected.kind ? charts : [])].map((view) => view.update(context)));
  }

  const refresh = oneAtATime(() =>
    update().catch((error) => tell(element("p", { class: "failure" }, `${error.message} Trying again in a moment.`))),
  );
  selection.onChange(() => {
    page.ariaBusy = "true";
    refresh().then(() => (page.ariaBusy = null));
  });
  followTheme(refresh);

  await refresh();
  for (;;) {
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
    // TensorBoard keeps the frames of its other tabs alive but hidden, and a redraw would cancel a drag.
    const watched = !document.hidden && document.body.offsetWidth > 0;
    if (watched && !document.querySelector(".dragcover")) await refresh();
  }
}

/**
 * A call made while the task runs causes one more run after it, so that an old answer never overwrites a new one.
 * @param {() => Promise<void>} task
 */
function oneAtATime(task) {
  /** @type {Promise<void> | null} */
  let running = null;
  let wanted = false;
  async function drain() {
    while (wanted) {
      wanted = false;
      await task();
    }
    running = null;
  }
  return () => {
    wanted = true;
    return (running ??= drain());
  };
}

/**
 * @param {[number, number]} steps
 * @returns {[number, number]} With a margin, since what matters most is often in the last step.
 */
function axisRange([first, last]) {
  const margin = 0.5 + (last - first) * 0.015;
  return [first - margin, last + margin];
}

/** @param {string | null} logdir */
function nothingFound(logdir) {
  if (logdir === null) {
    return [element("h2", {}, "TrainerMon reads a local directory"), "Start TensorBoard with --logdir DIR."];
  }
  return [
    element("h2", {}, "No monitor output yet"),
    element("p", {}, "Nothing under ", element("code", {}, logdir), " is output of TrainerMon or msprobe."),
    element("p", {}, "Point --logdir at a monitor_output directory or above it, or add this to your training script:"),
    element("pre", {}, "from monitor import TrainerMon\n\nTrainerMon().monitor(model, optimizer)"),
    element("p", {}, "This page fills in as soon as the job writes."),
  ];
}
