/** The Dumps tab: a dump's verdict, the tree of its calls, and the chosen call. */

import { get } from "./api.js";
import { picker, plainOptions } from "./controls.js";
import { changeDetector, element, notes } from "./dom.js";
import { callPanel } from "./dump_call_panel.js";
import { callsPanel } from "./dump_calls_panel.js";
import { checkBanner } from "./dump_check.js";
import { noDumps } from "./dump_parts.js";
import { dumpVerdict } from "./dump_verdict.js";
import { dumpOfRun } from "./selection.js";

/** @typedef {import("./dump_api.js").Part} Part */

/**
 * @param {import("./selection.js").Selection} selection
 * @returns {import("./index.js").View}
 */
export function dumpsView(selection) {
  /** @type {Part} What is shown, which is the nearest to the selection that the dump has. */
  let part;
  const [dumpPicker, stepPicker, rankPicker] = [
    picker("Dump", (dump) => selection.set({ dump, call: null })),
    picker("Step", (step) => selection.set({ ...part, step: Number(step) })),
    picker("Rank", (rank) => selection.set({ ...part, rank: Number(rank) })),
  ];
  const calls = callsPanel(selection, (call) => selection.set({ ...part, call }));
  const call = callPanel(calls.goTo);
  /** @param {{step: number, rank: number, name: string}} wanted */
  const showCall = ({ step, rank, name }) => {
    part = { ...part, step, rank };
    calls.goTo(name);
  };
  const verdict = dumpVerdict(showCall, () => selection.set({}));
  const check = checkBanner(showCall);
  const caveats = element("div", { class: "dump-caveats" });
  const caveatsChanged = changeDetector();
  const elsewhere = element("b", { class: "elsewhere" });
  const nothing = noDumps();
  const content = element(
    "div",
    { class: "dump-content", hidden: true },
    element("div", { class: "toolbar" }, dumpPicker.element, stepPicker.element, rankPicker.element, elsewhere),
    verdict.element,
    check.element,
    caveats,
    element("div", { class: "dump-panels" }, calls.element, call.element),
  );
  nothing.hidden = true;

  return {
    element: element("div", { class: "dumps" }, nothing, content),
    needsNoRun: () => true,
    async update(context) {
      const { selected, dumps } = context;
      nothing.hidden = dumps.length > 0;
      content.hidden = !dumps.length;
      if (!dumps.length) return;
      const { id } = dumps.find((one) => one.id === selected.dump) ?? dumpOfRun(context, selected.run) ?? dumps[0];
      dumpPicker.show(
        dumps.map((one) => [one.id, one.title]),
        id,
      );
      const incident = await verdict.update(id);
      const open = (/** @type {{step: number | null, rank: number | null}} */ { step, rank }) =>
        get("dump", { dump: id, step, rank });
      /** @type {import("./dump_api.js").Dump} */
      let dump = await open(incident && selected.step === null ? incident : selected);
      const hasStep = dump.step === selected.step;
      if (incident && selected.step !== null && !hasStep) dump = await open(incident);
      elsewhere.textContent = hasStep || selected.step === null ? "" : `This dump has no step ${selected.step}.`;
      part = { dump: id, step: dump.step, rank: dump.rank };
      stepPicker.show(plainOptions(dump.steps), `${dump.step}`);
      rankPicker.show(plainOptions(dump.ranks), `${dump.rank}`);
      check.show(dump.check);
      const untold = dump.caveats.filter((sentence) => !verdict.tells(sentence));
      if (caveatsChanged(untold)) caveats.replaceChildren(notes("Not recorded or not readable in this step", untold));

      const ofLayer = moduleCalls(selected.place?.layer);
      const likely = hasStep ? [...ofLayer, dump.origin] : [dump.origin, ...ofLayer];
      const names = selected.call ? [selected.call] : [...likely, dump.first];
      const found = dump.error ? { call: null } : await firstCall(part, names);
      await calls.update(part, dump, found.call, selected.callSearch);
      if (found.call) call.show(part, found.call);
      else if (dump.error) call.say("Choose another step or rank.");
      else if (found.damage) call.say(found.damage);
      else if (selected.call) call.say(`Step ${part.step} of rank ${part.rank} has no call ${selected.call}.`);
      else call.say("");
    },
  };
}

/**
 * What the layer that is chosen in another tab may be here: a module, or a module's tensor.
 * @param {string | undefined} layer
 */
function moduleCalls(layer) {
  const path = layer?.replace(/^vp\d+:|:head\d+$/g, "") ?? "";
  return [path, path.replace(/\.?[^.]*$/, "")].filter(Boolean).map((module) => `Module.${module}.*.forward`);
}

/**
 * @param {Part} part
 * @param {(string | null)[]} names
 * @returns {Promise<{call: import("./dump_api.js").Call | null, damage?: string}>}
 */
async function firstCall(part, names) {
  for (const call of names.filter(Boolean)) {
    const found = await get("dump_call", { ...part, call });
    if (found.call || found.damage) return found;
  }
  return { call: null };
}
