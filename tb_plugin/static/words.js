/** How kinds, layers and numbers are written on the page. */

/** @type {Record<string, string>} */
const KINDS = {
  actv: "Activations",
  actv_grad: "Activation gradients",
  grad_unreduced: "Gradients, this rank's own",
  grad_reduced: "Gradients",
  grad_carried: "Gradients left from the last step",
  param_origin: "Weights before the step",
  param_updated: "Weights after the step",
  update: "Updates",
  buffer: "Buffers",
  other: "Momentum-gradient agreement",
  adam_update: "Adam's update",
  adam_ratio: "Adam's ratio",
  linear_hook: "Stable rank",
  attention_hook: "Attention",
  attention_head: "Attention by head",
  moe_router_weight_hook: "Router weights",
  moe_router_logit_hook: "Router logits",
  expert_load: "Load of the experts",
  adhoc: "Ad hoc tensors",
  cc: "Communication",
  scalars: "Scalars",
};

/** @type {Record<string, string>} */
const STATISTICS = {
  ...{ loss: "Loss", grad_norm: "Gradient norm", lr: "Learning rate", loss_scale: "Loss scale" },
  ...{ entropy: "Entropy", max_logit: "Max logit", softmax_max: "Largest probability" },
};

const MAX_LISTED = 8;

/** @param {string} kind */
export function kindTitle(kind) {
  return Object.hasOwn(KINDS, kind) ? KINDS[kind] : `Optimizer's ${kind}`;
}

/**
 * The root module's path is empty, which would read as a mistake.
 * @param {string} layer
 */
export function layerTitle(layer) {
  return layer.replace(/^(vp\d+:)?(?=\.|:head\d+$|$)/, "$1(model)");
}

/**
 * @param {number} value
 * @param {number} [digits]
 */
export function number(value, digits = 4) {
  const size = Math.abs(value);
  const rounded = Number(value.toPrecision(digits));
  return size !== 0 && (size < 1e-3 || size >= 1e6) ? rounded.toExponential() : String(rounded);
}

/**
 * @param {string} op
 * @param {number | string} value
 */
export function reading(op, value) {
  return typeof value === "number" ? `${op} ${number(value, 6)}` : value;
}

/** @param {number} count */
export function whole(count) {
  return count.toLocaleString("en-US");
}

/**
 * @param {number} count
 * @param {string} noun
 */
export function counted(count, noun) {
  return `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
}

/** @param {(string | number)[]} items */
export function listed(items) {
  const more = items.length - MAX_LISTED;
  return items.slice(0, MAX_LISTED).join(", ") + (more > 0 ? ` and ${whole(more)} more` : "");
}

/** @param {import("./api.js").RunEntry} run */
export function runTitle({ id, started_at }) {
  return `${id} · ${new Date(started_at * 1000).toLocaleString("en-GB", { dateStyle: "medium", timeStyle: "medium" })}`;
}

/** @param {string} name Of a statistic or a logged scalar. */
export function statisticTitle(name) {
  return Object.hasOwn(STATISTICS, name) ? STATISTICS[name] : name;
}

/**
 * @param {number} first
 * @param {number} last
 */
export function stepRange(first, last) {
  return first === last ? `step ${first}` : `steps ${first}–${last}`;
}
