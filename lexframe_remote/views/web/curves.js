/** Lines over the layers, with a key. */

import { make } from "./dom.js";

const [WIDTH, HEIGHT] = [340, 112];
const PLOT = { left: 30, right: WIDTH - 8, top: 6, bottom: HEIGHT - 18 };

/**
 * A null leaves a gap.
 * @param {string} title
 * @param {number[]} layers
 * @param {Curve[]} curves
 * @param {number} marked the layer that has a rule
 * @param {number} [most] the top of the axis, by default the largest value
 */
export function chart(title, layers, curves, marked, most) {
  const values = curves.flatMap((curve) => curve.values.map((value) => value ?? 0));
  const largest = Math.max(...values, 0.1);
  const top = most ?? (largest < 10 ? Math.ceil(10 * largest) / 10 : Math.ceil(largest));
  const [first, last] = [Math.min(...layers), Math.max(...layers)];
  /** @param {number} layer */
  const x = (layer) =>
    PLOT.left + ((PLOT.right - PLOT.left) * (layer - first)) / (last - first || 1);
  /** @param {number} value */
  const y = (value) => PLOT.bottom - ((PLOT.bottom - PLOT.top) * value) / top;
  const figure = shape("svg", {
    viewBox: `0 0 ${WIDTH} ${HEIGHT}`,
    role: "img",
    "aria-label": title,
  });
  for (const value of [0, top]) {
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
  curves.forEach((curve, index) => {
    // A point between two gaps is a line of no length, which its round cap makes a dot.
    const steps = curve.values.map((value, i) =>
      value === null
        ? ""
        : `${curve.values[i - 1] == null ? "M" : "L"}${x(layers[i])},${y(value)}h0`,
    );
    figure.append(shape("path", { class: `curve series${index}`, d: steps.join("") }));
  });
  const key = curves.map(({ name }, index) =>
    make("span", { className: `key series${index}` }, name),
  );
  return make("figure", {}, make("figcaption", {}, make("h3", {}, title), ...key), figure);
}

/**
 * @param {string} tag
 * @param {Record<string, string | number>} attributes
 */
function shape(tag, attributes, text = "") {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, String(value));
  element.textContent = text;
  return element;
}
