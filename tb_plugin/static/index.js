/** The entry point that TensorBoard calls. It keeps the open view in step with the selection and a running job. */

import { Abandoned, abandonSlowAnswers, followProgress, get } from "./api.js";
import { attentionView } from "./attention_view.js";
import { compareView } from "./compare_view.js";
import { element } from "./dom.js";
import { dumpsView } from "./dump_view.js";
import { header } from "./header.js";
import { heatmapView } from "./heatmap_view.js";
import { incidentStrip } from "./incident_card.js";
import { layerView } from "./layer_view.js";
import { followLink } from "./link.js";
import { notices } from "./notices.js";
import { overviewView } from "./overview_view.js";
import { Selection } from "./selection.js";
import { stepSpan } from "./step_axis.js";
import { followTheme } from "./theme.js";

/**
 * @typedef {object} Facts
 * @property {import("./api.js").Run} run Absent in the views of dumps, as is `range`.
 * @property {import("./selection.js").Selected} selected
 * @property {import("./api.js").Range} range The step axis that all charts share.
 * @typedef {import("./api.js").Listing & Facts} Context What every view draws from.
 *
 * @typedef {object} View
 * @property {HTMLElement} element
 * @property {(context: Context) => void | Promise<void>} update Called often; it redraws only what has changed.
 * @property {(listing: import("./api.js").Listing) => boolean} [needsNoRun]
 */

const POLL_MS = 3000;
const STYLES = ["page.css", "charts.css", "dumps.css"];

export async function render() {
  document.documentElement.lang = "en";
  await Promise.all(STYLES.map(loadStyle));
  const selection = new Selection();
  const writeLink = followLink(selection);
  /** @type {Record<string, View>} */
  const views = {
    ...{ overview: overviewView(selection), heatmap: heatmapView(selection), layer: layerView(selection) },
    ...{ attention: attentionView(selection), dumps: dumpsView(selection), compare: compareView(selection) },
  };
  const [top, notice] = [header(selection, Object.keys(views)), notices(selection)];
  const strip = incidentStrip(selection);
  const panel = element("div", { id: "view", role: "tabpanel" });
  const page = element("main", { "aria-busy": "true" }, top.element, notice.element, strip.element, panel);
  document.body.append(page);
  followProgress(notice.progress);

  /** @type {import("./api.js").Listing | null} */
  let listing = null;
  /** @type {{id: string | null, run: import("./api.js").Run, isStale?: boolean} | null} */
  let known = null;

  /** @param {View | null} view */
  function show(view) {
    for (const one of Object.values(views)) one.element.hidden = one !== view;
    strip.element.hidden = ![views.heatmap, views.layer, views.attention].some((one) => one === view);
  }

  /** @param {import("./api.js").RunEntry[]} runs */
  async function openRun(runs) {
    const { run: id, rank: asked } = selection.current;
    const rank = runs.find((entry) => entry.id === id)?.ranks.find((one) => one === asked);
    if (known?.id !== id) show(null);
    if (known?.id !== id || known.run.rank !== rank || known.isStale) {
      known = { id, run: await get("run", { run: id, rank }) };
    }
    return known.run;
  }

  async function update() {
    const found = (listing ??= /** @type {import("./api.js").Listing} */ (await get("runs")));
    notice.lostRun(selection.settleRun(found));
    const asked = selection.current;
    const view = views[asked.view ?? ""];
    const needsRun = !view.needsNoRun?.(found);
    top.update(found, asked, known?.id === asked.run ? known.run : null, needsRun);
    if (notice.nothingIn(found, needsRun)) return show(null);
    const run = needsRun ? await openRun(found.runs) : null;
    if (selection.current !== asked) return; // another update is waiting
    if (run) selection.settleWithin(run);
    const selected = selection.current;
    writeLink();
    if (run) top.update(found, selected, run, needsRun);
    panel.setAttribute("aria-labelledby", `tab-${selected.view}`);
    show(view);
    const range = run && stepSpan(selected.steps ?? run.all_steps ?? [0, 1]);
    const context = /** @type {Context} */ ({ ...found, run, selected, range });
    if (run) strip.update(context);
    await view.update(context);
  }

  const refresh = oneAtATime(
    () => update().then(notice.recovered, (error) => error instanceof Abandoned || notice.failed(error)),
    () => (page.ariaBusy = null),
  );
  selection.onChange(() => {
    page.ariaBusy = "true";
    abandonSlowAnswers();
    refresh();
  });
  followTheme(refresh);
  show(null);
  panel.append(...Object.values(views).map((view) => view.element));

  for (;;) {
    // TensorBoard keeps the frames of its other tabs alive but hidden, and a redraw would cancel a drag.
    const isWatched = !document.hidden && document.body.offsetWidth > 0;
    if (!listing || (isWatched && !document.querySelector(".dragcover"))) {
      [listing, known] = [null, known && { .../** @type {any} */ (known), isStale: true }];
      await refresh();
    }
    await new Promise((resume) => setTimeout(resume, POLL_MS));
  }
}

/** @param {string} name */
function loadStyle(name) {
  const href = new URL(name, import.meta.url).href;
  return new Promise((done) => document.head.append(element("link", { rel: "stylesheet", href, onload: done })));
}

/**
 * A call made while the task runs causes one more run after it, so that an old answer never overwrites a new one.
 * @param {() => Promise<unknown>} task
 * @param {() => void} onIdle
 */
function oneAtATime(task, onIdle) {
  /** @type {Promise<void> | null} */
  let running = null;
  let wanted = false;
  async function drain() {
    while (wanted) {
      wanted = false;
      await task();
    }
    running = null;
    onIdle();
  }
  return () => {
    wanted = true;
    return (running ??= drain());
  };
}
