/** The verdict, beside a timeline of its incidents, the loss, the gradient norm and the learning rate. */

import { chartSource } from "./api.js";
import { element, keyed } from "./dom.js";
import { MARGIN, figure, lineFigure } from "./figure.js";
import { plain } from "./plot.js";
import { overSteps, stepPlot } from "./step_axis.js";
import { colour } from "./theme.js";
import { verdict } from "./verdict.js";
import { kindTitle, layerTitle, statisticTitle, stepRange } from "./words.js";

/**
 * @typedef {import("./index.js").Context} Context
 * @typedef {import("./selection.js").Selection} Selection
 */

const HEIGHT = { least: 110, most: 220, caption: 26, rest: 80 };
/** Of the axis. Incidents that lie nearer than this share a label. */
const LABEL_ROOM = 0.16;

/**
 * @param {Selection} selection
 * @returns {import("./index.js").View}
 */
export function overviewView(selection) {
  const [headlines, layer] = [chartSource("timeline"), chartSource("layer")];
  const [findings, lane] = [verdict(selection), incidentLane(selection)];
  const [stack, hint] = [element("div"), element("p", { class: "muted hint" })];
  const figures = keyed(stack, () => lineFigure(selection, HEIGHT.least));
  const timeline = element("section", { class: "card figures", "aria-label": "Timeline" }, lane.element, stack, hint);
  const view = element("div", { class: "overview" }, findings.element, timeline);
  return {
    element: view,
    async update(context) {
      findings.update(context);
      const { place, steps } = context.selected;
      /** @type {[Record<string, import("./api.js").Line>, {panels: import("./api.js").Panel[]} | null]} */
      const [lines, own] = await Promise.all([
        headlines(context, { derived: 1 }),
        place && place.kind !== "scalars" ? layer(context, place) : null,
      ]);
      const charts = [...Object.entries(lines).map(headlineChart), ...layerCharts(own?.panels[0], place?.layer ?? "")];
      hint.textContent = lines.loss
        ? ""
        : steps
          ? `No loss was recorded in ${stepRange(...steps)}.`
          : "No loss was recorded. To see it here, call monitor.log(loss=loss) in each step.";
      const parts = figures(charts.map(({ title, series }) => `${title} ${series[0].name}`));
      const share = Math.floor((view.clientHeight - HEIGHT.rest) / charts.length) - HEIGHT.caption;
      const isBeside = timeline.offsetTop === findings.element.offsetTop;
      const height = isBeside ? Math.min(Math.max(share, HEIGHT.least), HEIGHT.most) : HEIGHT.least;
      await Promise.all([
        lane.draw(context),
        ...parts.map((part, at) => part.draw(context, { ...charts[at], height })),
      ]);
    },
  };
}

/** @param {[string, import("./api.js").Line]} entry */
function headlineChart([name, line]) {
  return { title: statisticTitle(name), series: [{ name: statisticTitle(name), line }] };
}

/**
 * Its norm, or else its first two statistics.
 * @param {import("./api.js").Panel | undefined} panel
 * @param {string} layer
 */
function layerCharts(panel, layer) {
  if (!panel) return [];
  const ops = "norm" in panel.lines ? ["norm"] : Object.keys(panel.lines).slice(0, 2);
  const [title, subject] = [kindTitle(panel.kind), layerTitle(layer)];
  return ops.map((name) => ({ title, subject, series: [{ name, line: panel.lines[name] }] }));
}

/**
 * The incidents of all ranks. A click chooses one.
 * @param {Selection} selection
 */
function incidentLane(selection) {
  /** @type {import("./api.js").Incident[]} */
  let shown = [];
  const plot = stepPlot(selection, { onClick: ({ pointIndex }) => selection.jumpTo(shown[pointIndex], "overview") });
  const part = figure(plot);
  return {
    element: part.element,
    /** @param {Context} context */
    async draw(context) {
      shown = context.run.incidents.first;
      part.element.hidden = !shown.length;
      if (!shown.length) return;
      const columns = /** @type {const} */ ([
        "step",
        "last_step",
        "rank",
        "severity",
        "rule",
        "phase",
        "name",
        "message",
      ]);
      const rows = () => [[...columns], ...shown.map((incident) => columns.map((column) => incident[column]))];
      part.caption({ title: "Incidents", keys: [], fileName: "incidents", rows });
      const [left, right] = context.range;
      /** @type {number[]} */
      const labelled = [];
      const hasRoom = (/** @type {number} */ step) =>
        labelled.every((other) => Math.abs(other - step) > 2 * LABEL_ROOM * (right - left)) && labelled.push(step);
      const markers = {
        ...{ x: shown.map(({ step }) => step), y: shown.map(() => 0), mode: "markers+text" },
        text: shown.map(({ step, rule }) => (hasRoom(step) ? ` ${plain(rule)} ` : "")),
        textposition: shown.map(
          ({ step }) => `middle ${step > right - LABEL_ROOM * (right - left) ? "left" : "right"}`,
        ),
        textfont: { color: colour("text"), size: 11 },
        marker: {
          size: 11,
          symbol: shown.map(({ severity }) => (severity === "error" ? "circle" : "triangle-up")),
          color: shown.map(({ severity }) => colour(severity)),
        },
        hovertext: shown.map(({ rule, name, step, rank }) => plain(`${rule}: ${name}, step ${step}, rank ${rank}`)),
        hoverinfo: "text",
      };
      const xaxis = { ...overSteps(context).xaxis, showticklabels: false };
      await plot.draw([markers], { xaxis, yaxis: { visible: false }, height: 30, margin: { ...MARGIN, b: 4 } });
    },
  };
}
