/** Attention: a small picture of each head, and tables of weights under their tokens. */

import { NOTHING } from "./columns.js";
import { fill, make, quiet, rove } from "./dom.js";
import { drawGrid, windowAround } from "./grid.js";
import { decimal, largestOf, range, within } from "./numbers.js";

const [MOST_KEYS, MOST_PIXELS] = [48, 40];
/** @type {WeakMap<Patterns, Uint16Array>} */
const decoded = new WeakMap();

/**
 * What one query reads. It has a weight for each position up to its own, or null if unknown.
 * @param {Patterns} patterns
 * @param {string} head such as "9.9"
 * @param {number} query
 * @returns {Maybe[]}
 */
export function weightsOf(patterns, head, query) {
  const { blocks, heads, tokens, firstQuery, full } = patterns;
  const all = decoded.get(patterns) ?? decode(patterns.weights);
  decoded.set(patterns, all);
  /** @param {number} stop */
  const before = (stop) => (stop * (stop + 1) - firstQuery * (firstQuery + 1)) / 2;
  const [block, number] = head.split(".").map(Number);
  const start = (blocks.indexOf(block) * heads + number) * before(tokens.length) + before(query);
  return Array.from(all.subarray(start, start + query + 1), (n) => (n > full ? null : n / full));
}

/**
 * A button for each head, with its pattern. They are made once for each `patterns`.
 * @param {HTMLElement} container
 * @param {Patterns} patterns
 * @param {string} chosen
 * @param {(head: string) => void} choose
 */
export function drawThumbnails(container, patterns, chosen, choose) {
  const group = thumbnails.get(patterns) ?? thumbnailsOf(patterns);
  thumbnails.set(patterns, group);
  for (const each of group.querySelectorAll("button")) {
    each.ariaPressed = String(each.value === chosen);
    each.tabIndex = each.value === chosen ? 0 : -1;
    each.onclick = () => choose(each.value);
  }
  fill(container, group);
  return container;
}

/**
 * All heads of the chosen one's block, at one query.
 * @param {HTMLElement} container
 * @param {Patterns} patterns
 * @param {{head: string, query: number}} chosen
 * @param {(head: string) => void} choose
 */
export function drawBlock(container, patterns, { head, query }, choose) {
  const names = headsOf(patterns, Number(head.split(".")[0]));
  const weights = names.map((name) => weightsOf(patterns, name, query));
  const table = { corner: "head", rows: names, weights, row: names.indexOf(head) };
  return drawWeights(container, patterns.tokens, table, (row) => choose(names[row]));
}

/**
 * One head, at the queries around the chosen one.
 * @param {HTMLElement} container
 * @param {Patterns} patterns
 * @param {{head: string, query: number}} chosen
 * @param {(query: number) => void} choose
 */
export function drawPattern(container, patterns, { head, query }, choose) {
  const { start, stop } = windowAround(query, patterns.tokens.length);
  const queries = range(Math.max(start, patterns.firstQuery), stop);
  const table = {
    corner: "query",
    rows: queries.map((at) => `${patterns.tokens[at]} ${at}`),
    weights: queries.map((at) => weightsOf(patterns, head, at)),
    row: queries.indexOf(query),
  };
  return drawWeights(container, patterns.tokens, table, (row) => choose(queries[row]));
}

/** @type {WeakMap<Patterns, HTMLElement>} */
const thumbnails = new WeakMap();

/** @param {Patterns} patterns @param {number} block */
function headsOf({ heads }, block) {
  return range(0, heads).map((head) => `${block}.${head}`);
}

/** @param {Patterns} patterns */
function thumbnailsOf(patterns) {
  /** @param {string} name */
  const thumbnail = (name) =>
    make(
      "button",
      { type: "button", value: name, "aria-label": `Head ${name}`, "data-key": "head" },
      picture(patterns, name),
      name,
    );
  const lines = patterns.blocks.map((block) =>
    make("div", {}, ...headsOf(patterns, block).map(thumbnail)),
  );
  const group = make("div", { className: "thumbnails" }, ...lines);
  rove(group, "button");
  return group;
}

/**
 * A pixel of a long text has the largest of its weights.
 * @param {Patterns} patterns
 * @param {string} head
 */
function picture(patterns, head) {
  const [count, first] = [patterns.tokens.length, patterns.firstQuery];
  const [width, height] = [count, count - first].map((size) => Math.min(size, MOST_PIXELS));
  const image = new ImageData(width, height);
  for (const query of range(first, count)) {
    const y = Math.floor(((query - first) * height) / (count - first));
    weightsOf(patterns, head, query).forEach((weight, key) => {
      const at = 4 * (y * width + Math.floor((key * width) / count));
      image.data.set([24, 150, 138, Math.max(image.data[at + 3], 255 * (weight ?? 0))], at);
    });
  }
  const canvas = make("canvas", { width, height });
  canvas.getContext("2d")?.putImageData(image, 0, 0);
  return canvas;
}

/**
 * The chosen key is the table's own matter, and its weight stands under it.
 * @param {HTMLElement} container
 * @param {string[]} tokens
 * @param {{corner: string, rows: string[], weights: Maybe[][], row: number}} table
 * @param {(row: number) => void} choose
 */
function drawWeights(container, tokens, table, choose) {
  const { corner, rows, weights, row } = table;
  const count = largestOf(weights.map(({ length }) => length));
  const peaks = range(0, count).map((key) => largestOf(weights.map((each) => each[key])));
  const strongest = range(0, count).toSorted((a, b) => peaks[b] - peaks[a]);
  const keys = strongest.slice(0, MOST_KEYS).toSorted((a, b) => a - b);
  const column = Math.max(0, keys.indexOf(Number(container.dataset.chosenKey)));
  /** @param {number} i @param {number} key */
  const said = (i, key) => `${rows[i]} reads ${tokens[key]} (${key}): ${decimal(weights[i][key])}`;
  const grid = container.querySelector("div") ?? make("div", { className: "grid fine" });
  drawGrid(grid, {
    label: `Weights by ${corner} and key`,
    rows,
    corner,
    runsDown: true,
    columns: keys.map((key) => ({
      head: tokens[key],
      under: `${key}`,
      cell: (i) => weightCell(weights[i][key], said(i, key)),
    })),
    row,
    column,
    choose: (i, j) => {
      container.dataset.chosenKey = `${keys[within(j, keys.length)]}`;
      choose(i);
    },
  });
  const cut = keys.length < count && ` Of ${count} keys, the ${keys.length} most read are shown.`;
  fill(container, grid, quiet(`${said(row, keys[column])}.`, cut));
  return container;
}

/**
 * @param {Maybe | undefined} weight undefined for a later key
 * @param {string} hint
 * @returns {Cell}
 */
function weightCell(weight, hint) {
  if (weight === null) return NOTHING;
  if (weight === undefined) return { text: "", shade: 0, tone: "absent" };
  const text = weight < 0.095 ? "" : `${Math.round(100 * weight)}`;
  return { text, shade: weight, tone: "up", hint };
}

/** @param {string} base64 */
function decode(base64) {
  return new Uint16Array(Uint8Array.from(atob(base64), (byte) => byte.charCodeAt(0)).buffer);
}
