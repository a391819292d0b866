/** Follows TensorBoard's dark mode. All colours are custom properties in page.css. */

/** @param {() => void} onChange */
export function followTheme(onChange) {
  const host = window.parent.document.body;
  const apply = () => document.documentElement.classList.toggle("dark", host.classList.contains("dark-mode"));
  apply();
  new MutationObserver(() => {
    if (isDark() !== apply()) onChange();
  }).observe(host, { attributeFilter: ["class"] });
}

export function isDark() {
  return document.documentElement.classList.contains("dark");
}

/** @param {string} name */
export function colour(name) {
  return getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
}

/** The custom property for each value that has no place on a colour scale. */
export const SPECIAL_COLOURS = { NaN: "nan", Inf: "inf", "-Inf": "minus-inf", 0: "zero" };

/**
 * From low to high.
 * @param {import("./selection.js").Selected["scale"]} scale
 */
export function ramp(scale) {
  return colour(scale === "relative" ? "diverging" : "sequential").split(/,\s*/);
}
