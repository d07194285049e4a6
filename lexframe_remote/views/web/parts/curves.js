/** Lines over the layers, with a key. */

import { make, shape } from "./dom.js";
import { largestOf } from "./numbers.js";

const [WIDTH, HEIGHT] = [340, 112];
const PLOT = { left: 42, right: WIDTH - 8, top: 6, bottom: HEIGHT - 18 };

/**
 * @typedef {{ends: [number, number], share: (value: number) => number}} Scale from bottom to top
 */

/** @param {Curve[]} curves @param {number} [most] by default the largest value @returns {Scale} */
export function fromZero(curves, most) {
  const largest = Math.max(0.1, largestOf(curves.flatMap(({ values }) => values)));
  const top = most ?? (largest < 10 ? Math.ceil(10 * largest) / 10 : Math.ceil(largest));
  return { ends: [0, top], share: (value) => value / top };
}

/** By powers of ten, with rank 1 on top. @param {Curve[]} curves @returns {Scale} */
export function byRank(curves) {
  const worst = Math.max(10, largestOf(curves.flatMap(({ values }) => values)));
  const powers = Math.ceil(Math.log10(worst));
  return { ends: [10 ** powers, 1], share: (rank) => 1 - Math.log10(rank) / powers };
}

/**
 * A null leaves a gap.
 * @param {string} title
 * @param {number[]} layers
 * @param {Curve[]} curves
 * @param {number} marked the layer that has a rule
 * @param {Scale} scale
 */
export function chart(title, layers, curves, marked, scale) {
  const [first, last] = [Math.min(...layers), Math.max(...layers)];
  /** @param {number} layer */
  const x = (layer) =>
    PLOT.left + ((PLOT.right - PLOT.left) * (layer - first)) / (last - first || 1);
  /** @param {number} value */
  const y = (value) => PLOT.bottom - (PLOT.bottom - PLOT.top) * scale.share(value);
  const figure = shape("svg", {
    viewBox: `0 0 ${WIDTH} ${HEIGHT}`,
    role: "img",
    "aria-label": title,
  });
  for (const value of scale.ends) {
    figure.append(
      shape("path", { class: "rule", d: `M${PLOT.left},${y(value)}H${PLOT.right}` }),
      shape("text", { x: PLOT.left - 4, y: y(value) + 3, "text-anchor": "end" }, String(value)),
    );
  }
  for (const layer of new Set([first, marked, last])) {
    figure.append(
      shape("text", { x: x(layer), y: HEIGHT - 4, "text-anchor": "middle" }, `${layer}`),
    );
  }
  figure.append(shape("path", { class: "rule", d: `M${x(marked)},${PLOT.top}V${PLOT.bottom}` }));
  for (const { values, style } of curves) {
    // A point between two gaps is a line of no length, which its round cap makes a dot.
    const steps = values.map((value, i) =>
      value === null ? "" : `${values[i - 1] == null ? "M" : "L"}${x(layers[i])},${y(value)}h0`,
    );
    figure.append(shape("path", { class: `curve ${style}`, d: steps.join("") }));
  }
  const key = curves.map(
    ({ name, style }) => name && make("span", { className: `key ${style}` }, name),
  );
  return make("figure", {}, make("figcaption", {}, make("h3", {}, title), ...key), figure);
}
