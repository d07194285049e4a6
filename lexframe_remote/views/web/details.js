/** One cell: its top tokens, and their curves by layer. */

import { trackedOrListed } from "./columns.js";
import { chart } from "./curves.js";
import { button, decimal, make, quiet, shaded } from "./dom.js";

const CURVES = 3;

/**
 * The tokens that get a curve: the followed one, then the cell's first.
 * @param {Grid} grid
 * @param {number} row
 * @param {number} column
 * @param {Tracked | undefined} followed
 */
export function curveIds(grid, row, column, followed) {
  const ids = [followed?.id ?? -1, ...grid.ids[row][column].slice(0, CURVES)];
  return [...new Set(ids.filter((id) => id >= 0))];
}

/**
 * @param {Grid} grid
 * @param {number} row
 * @param {number} column
 * @param {Tracked | undefined} followed
 * @param {(id: number) => void} follow
 * @param {Grid} [exact] a reading of this position alone that tracks the `curveIds`
 */
export function details(grid, row, column, followed, follow, exact) {
  const ids = grid.ids[row][column];
  if (ids[0] < 0) return [quiet("This lens has no map for the layer.")];
  const lines = ids.map((id, k) => {
    const probability = grid.probs?.[row][column][k];
    const token = button(grid.names[id], () => follow(id), `Follow ${grid.names[id]}`);
    token.ariaPressed = String(id === followed?.id);
    return barLine(token, probability ?? 0, grid.probs ? decimal(probability) : `#${k + 1}`);
  });
  const words = grid.band?.words[column].map(([word, weight]) =>
    barLine(word, weight, decimal(weight, 2)),
  );
  return [
    make("h3", {}, `Top tokens by ${grid.title}`, make("small", {}, "click one to follow it")),
    make("table", { id: "top", className: "list" }, ...lines),
    ...(grid.probs ? curves(grid, row, column, followed, exact) : []),
    grid.band && make("h3", {}, grid.band.title),
    words && make("table", { className: "list" }, ...words),
  ];
}

/**
 * @param {Node | string} label
 * @param {number} share
 * @param {string} text
 */
function barLine(label, share, text) {
  const bar = shaded(make("div", { className: "bar" }), share, "top");
  return make("tr", {}, make("th", {}, label), make("td", {}, bar), make("td", {}, text));
}

/**
 * @param {Grid} grid
 * @param {number} row
 * @param {number} column
 * @param {Tracked | undefined} followed
 * @param {Grid | undefined} exact
 */
function curves(grid, row, column, followed, exact) {
  const [source, at] = exact ? [exact, 0] : [grid, column];
  const tokens = curveIds(grid, row, column, followed).map((id) => {
    const { name, probs } = trackedOrListed(source, id);
    return { name, values: probs?.map((layer) => layer[at]) ?? [] };
  });
  const kl = { name: "", values: grid.kl?.map((layer) => layer[column]) ?? [] };
  const hasGaps = tokens.some(({ values }) => values.includes(null));
  const klTitle = `KL from the output by layer: ${decimal(kl.values[row], 2)} nats here`;
  return [
    chart("Probability by layer", grid.layers, tokens, grid.layers[row], 1),
    hasGaps && quiet("A curve has a gap where its token is not among the top ones."),
    chart(klTitle, grid.layers, [kl], grid.layers[row]),
  ];
}
