/** A dump's verdict. It needs every step and rank, so the view goes on without it until it is there. */

import { get } from "./api.js";
import { alertBanner, changeDetector, element, notes, statusBanner } from "./dom.js";
import { sourceLine } from "./dump_parts.js";
import { listed } from "./words.js";

/** @typedef {import("./dump_api.js").DumpVerdict} DumpVerdict */

/** A verdict that comes sooner is drawn together with the tree. */
const PATIENCE_MS = 400;

/**
 * @param {(incident: DumpVerdict["incidents"][number]) => void} onShow
 * @param {() => void} onLateIncident
 */
export function dumpVerdict(onShow, onLateIncident) {
  const [banners, caveats] = [element("div", { class: "incidents" }), element("div")];
  const [bannersChanged, caveatsChanged] = [changeDetector(), changeDetector()];
  /** @type {{dump: string, verdict?: DumpVerdict, asking?: Promise<void>} | null} */
  let state = null;

  /** @param {DumpVerdict | undefined} verdict */
  function draw(verdict) {
    if (caveatsChanged(verdict?.damage, verdict?.damage_count)) {
      const title = "Not recorded or not readable, and so not checked";
      caveats.replaceChildren(notes(title, verdict?.damage ?? [], verdict?.damage_count));
    }
    // A rebuilt alert would be announced again.
    if (!bannersChanged(verdict?.incidents.length ? verdict.incidents : verdict)) return;
    const cards = verdict?.incidents.map((incident) => card(incident, () => onShow(incident))) ?? [];
    banners.replaceChildren(...(cards.length ? cards : [noIncident(verdict)]));
  }

  return {
    element: element("section", { class: "dump-verdict", "aria-label": "Verdict on the dump" }, banners, caveats),
    /** @param {string} sentence */
    tells: (sentence) => Boolean(state?.verdict?.damage.includes(sentence)),
    /**
     * @param {string} dump
     * @returns {Promise<DumpVerdict["incidents"][number] | undefined>}
     */
    async update(dump) {
      const isNew = state?.dump !== dump;
      const own = (state = state && !isNew ? state : { dump });
      let isAwaited = true;
      own.asking ??= get("dump_verdict", { dump }, { inBackground: true })
        .catch((error) => ({ incidents: [], checked: null, refusal: error.message, damage: [], damage_count: 0 }))
        .then((verdict) => {
          const isNews = verdict.incidents.length && !own.verdict?.incidents.length;
          [own.verdict, own.asking] = [verdict, undefined];
          if (state !== own) return;
          draw(verdict);
          if (isNews && !isAwaited) onLateIncident();
        });
      if (isNew) await Promise.race([own.asking, new Promise((resume) => setTimeout(resume, PATIENCE_MS))]);
      isAwaited = false;
      draw(own.verdict);
      return own.verdict?.incidents[0];
    },
  };
}

/**
 * @param {DumpVerdict["incidents"][number]} incident
 * @param {() => void} onclick
 */
function card({ rule, step, rank, phase, name, message, advice, source, code, evidence }, onclick) {
  const where = ` Step ${step} · rank ${rank} · phase ${phase} · `;
  const others = Object.keys(evidence.other_ranks ?? {});
  const text = element(
    "div",
    {},
    element("h2", {}, element("span", { class: "badge" }, `Error: ${rule}`), where, element("code", {}, name)),
    element(
      "p",
      {},
      message,
      others.length ? ` Other ranks with NaN or Inf: ${listed(others)}. ` : " ",
      element("span", { class: "muted" }, advice),
    ),
    sourceLine(source, code),
  );
  return alertBanner(text, "Show the call", onclick);
}

/** @param {DumpVerdict | undefined} verdict */
function noIncident(verdict) {
  /** @type {["" | "healthy" | "warning", string, string | null]} */
  const [style, heading, text] = !verdict
    ? [
        "",
        "Looking for the first NaN or Inf…",
        "Each step and rank is read once. The calls below can be opened meanwhile.",
      ]
    : verdict.refusal
      ? ["warning", "Not checked", verdict.refusal]
      : verdict.damage_count
        ? ["warning", "No call makes NaN or Inf in what was recorded and could be read", verdict.checked]
        : [
            "healthy",
            "Healthy: no call makes NaN or Inf",
            `${verdict.checked} Masks of -Inf and unwritten memory do not count.`,
          ];
  return statusBanner(style, heading, text ?? "");
}
