/** A circuit's picture, whose nodes and edges can be picked. Depth goes upward. */

import { fill, notice, rove, shape } from "./dom.js";
import { largestOf, signed } from "./numbers.js";

/** Pixels for each of the layout's points, unless that is wider than the room. */
const [USUAL_SCALE, LEAST_SCALE] = [1.25, 0.85];
const MARGIN = 6;
/** A circuit with fewer edges than this shows little. */
const ENOUGH_EDGES = 20;
export const GRAPH_KEY =
  "Green is positive and red negative, and width is size. Dashed goes to a query, and dotted to " +
  "a key. Under a node is the token at which it matters most.";

/** @type {WeakMap<CircuitPicture, SVGElement>} */
const drawn = new WeakMap();

/**
 * The one of so many top edges, or else the smallest that shows enough.
 * @param {Circuit} circuit
 * @param {number} top
 * @returns {CircuitPicture | undefined}
 */
export function pictureOf({ pictures }, top) {
  const usual = pictures.find(({ edges }) => edges.length >= ENOUGH_EDGES) ?? pictures.at(-1);
  return pictures.find((picture) => picture.top === top) ?? usual;
}

/** @param {Circuit} circuit @returns {[string, string][]} */
export function sizesOf({ pictures }) {
  return pictures.map(({ top }) => [`${top}`, `Top ${top}`]);
}

/**
 * @param {HTMLElement} container
 * @param {Circuit} circuit
 * @param {CircuitPicture | undefined} picture
 * @param {string[]} marked names of nodes and edges
 * @param {(name: string) => void} pick
 */
export function drawGraph(container, circuit, picture, marked, pick) {
  if (!picture) {
    const none = "The top edges hold no way from the embedding to the output.";
    return fill(container, notice(circuit.lack || none));
  }
  const figure = drawn.get(picture) ?? figureOf(picture);
  drawn.set(picture, figure);
  for (const item of figure.querySelectorAll("[data-name]"))
    item.ariaPressed = String(marked.includes(item.getAttribute("data-name") ?? ""));
  /** @param {Event} event */
  function picked({ target }) {
    const name =
      target instanceof Element && target.closest("[data-name]")?.getAttribute("data-name");
    if (name) pick(name);
  }
  figure.onclick = picked;
  figure.onkeydown = (event) => {
    if (event.key !== "Enter" && event.key !== " ") return;
    event.preventDefault();
    picked(event);
  };
  fill(container, figure);
}

/** @param {CircuitPicture} picture */
function figureOf({ size, nodes, edges }) {
  const [width, height] = size.map((side) => side + 2 * MARGIN);
  const most = largestOf(edges.map(({ score }) => score)) || 1;
  const figure = shape(
    "svg",
    {
      class: "circuit",
      viewBox: `${-MARGIN} ${-MARGIN} ${width} ${height}`,
      role: "group",
      "aria-label": "The circuit. The arrow keys move among its nodes and edges.",
    },
    // The strongest lie on top, and the keys come to them first when they go back.
    ...edges.toReversed().map((edge) => edgeOf(edge, Math.abs(edge.score) / most)),
    ...nodes.toReversed().map(nodeOf),
  );
  figure.style.width = `clamp(${LEAST_SCALE * width}px, 100%, ${USUAL_SCALE * width}px)`;
  figure.querySelector(".node[data-name]")?.setAttribute("tabindex", "0");
  rove(figure, "[data-name]");
  return figure;
}

/** @param {string} name @param {string} label */
function pickable(name, label) {
  return { role: "button", tabindex: -1, "aria-label": label, "data-name": name };
}

/** @param {CircuitEdge} edge @param {number} strength */
function edgeOf({ name, input, score, curve, tip }, strength) {
  const d = `M${curve[0]}C${curve.slice(1).join(" ")}L${tip}`;
  const label = `${name}: ${signed(score, 3)}`;
  const width = Math.max(0.6, 3.6 * Math.sqrt(strength));
  return shape(
    "g",
    { class: `edge ${score < 0 ? "down" : "up"} into-${input}`, ...pickable(name, label) },
    shape("title", {}, label),
    shape("path", { class: "reach", d }),
    shape("path", { class: "line", d, "stroke-width": width }),
  );
}

/** @param {CircuitNode} node */
function nodeOf({ name, token, centre: [x, y], size: [width, height] }) {
  const isEnd = name === "embedding" || name === "output";
  const kind = isEnd ? "end" : name.endsWith("mlp") ? "mlp" : "head";
  const corner = { x: x - width / 2, y: y - height / 2 };
  return shape(
    "g",
    { class: `node ${kind}`, ...(isEnd ? {} : pickable(name, name)) },
    shape("rect", { ...corner, width, height, rx: kind === "mlp" ? 1 : 6 }),
    shape("text", { x, y: y + (token ? -1.5 : 3), class: "name" }, name),
    shape("text", { x, y: y + 8.5 }, token),
  );
}
