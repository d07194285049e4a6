/** One cell: its top tokens, and their curves by layer. */

import { toneOf, trackedOrListed } from "./columns.js";
import { byRank, chart, fromZero } from "./curves.js";
import { button, heading, make, quiet, shaded } from "./dom.js";
import { decimal, probability } from "./numbers.js";

/** Top tokens that nobody follows share a colour, and differ by their lines. */
const LINES = ["solid", "dashed", "dotted"];

/** @typedef {{grid: Grid, row: number, column: number}} Place */

/**
 * @param {number} layer
 * @param {number} position
 * @param {string} token
 */
export function cellTitle(layer, position, token) {
  return [`Layer ${layer}, position ${position} `, make("code", {}, token)];
}

/**
 * The tokens that get a curve: the followed ones, then the cell's first.
 * @param {Place} place
 * @param {Look} look
 */
export function curveIds({ grid, row, column }, { followed }) {
  const top = grid.ids[row][column].slice(0, LINES.length).filter((id) => id >= 0);
  return [...new Set([...followed, ...top])];
}

/**
 * @param {Place} place
 * @param {Look} look
 * @param {(id: number) => void} follow
 */
export function topTokens({ grid, row, column }, look, follow) {
  const ids = grid.ids[row][column];
  if (ids[0] < 0) return [quiet("This lens has no map for the layer.")];
  const lines = ids.map((id, k) => {
    const own = grid.probs?.[row][column][k];
    const token = button(grid.names[id], () => follow(id), `Follow ${grid.names[id]}`);
    token.ariaPressed = String(look.followed.includes(id));
    return barLine(token, own ?? 0, grid.probs ? probability(own) : `#${k + 1}`, toneOf(look, id));
  });
  return [
    heading(`Top ${grid.wordsOnly ? "words" : "tokens"} by ${grid.title}`, "click to follow"),
    make("table", { id: "top", className: "list" }, ...lines),
  ];
}

/**
 * @param {Place} place
 * @param {Look} look
 * @param {Grid} [exact] a reading of this position alone that tracks the `curveIds`
 */
export function byLayer(place, look, exact) {
  const { grid, row, column } = place;
  const [source, at] = exact ? [exact, 0] : [grid, column];
  const others = curveIds(place, look).filter((id) => !look.followed.includes(id));
  /** @param {number[]} ids @param {"probs" | "ranks"} measure @returns {Curve[]} */
  const curvesOf = (ids, measure) =>
    ids.map((id) => {
      const token = trackedOrListed(source, id);
      const style = `${toneOf(look, id)} ${LINES[others.indexOf(id)] ?? "solid"}`;
      return { name: token.name, style, values: token[measure]?.map((each) => each[at]) ?? [] };
    });
  const [probs, ranks] = [
    curvesOf(curveIds(place, look), "probs"),
    curvesOf(look.followed, "ranks"),
  ];
  const measure = look.colour === "entropy" ? "entropy" : "kl";
  const nats = [
    { name: "", style: "nats", values: grid[measure]?.map((all) => all[column]) ?? [] },
  ];
  const what = measure === "kl" ? "KL from the output" : "Entropy";
  /** @param {string} title @param {Curve[]} curves @param {import("./curves.js").Scale} scale */
  const drawn = (title, curves, scale) =>
    chart(title, grid.layers, curves, grid.layers[row], scale);
  const hasGaps = [...probs, ...ranks].some(({ values }) => values.includes(null));
  const words = grid.band?.words[column].map(([word, weight]) =>
    barLine(word, weight, decimal(weight, 2), "top"),
  );
  return [
    grid.probs && drawn("Probability by layer", probs, fromZero(probs, 1)),
    ranks.length > 0 && drawn("Rank by layer", ranks, byRank(ranks)),
    hasGaps && quiet("A curve has a gap where its token is not among the top ones."),
    grid.probs &&
      drawn(`${what} by layer: ${decimal(nats[0].values[row], 2)} nats here`, nats, fromZero(nats)),
    grid.band && heading(grid.band.title),
    words && make("table", { className: "list" }, ...words),
  ];
}

/**
 * The followed tokens. A click on one fills the grid with its numbers, or with top tokens again.
 * @param {Grid} grid
 * @param {Look} look
 * @param {(changes: Partial<Look>) => void} change
 */
export function followedChips(grid, look, change) {
  const chips = look.followed.map((id) => {
    const { name } = trackedOrListed(grid, id);
    const isMapped = id === look.mapped;
    const chip = button(name, () => change({ mapped: isMapped ? -1 : id }), `Show ${name}`);
    chip.ariaPressed = String(isMapped);
    chip.classList.add("key", toneOf(look, id));
    const drop = button("×", () => change(withFollowed(look, id)), `Stop following ${name}`);
    return make("span", { className: "segments" }, chip, drop);
  });
  const other = look.measure === "rank" ? "probability" : "rank";
  const turn = button(`Show ${other}`, () => change({ measure: other }));
  turn.dataset.key = "measure";
  return [grid.probs && look.followed.includes(look.mapped) && turn, ...chips];
}

/**
 * With one more token followed, or without it if it was.
 * @param {Look} look
 * @param {number} id
 */
export function withFollowed({ followed, mapped }, id) {
  if (!followed.includes(id)) return { followed: [...followed, id], mapped: id };
  const others = followed.filter((each) => each !== id);
  return { followed: others, mapped: mapped === id ? (others.at(-1) ?? -1) : mapped };
}

/**
 * @param {Node | string} label
 * @param {number} share
 * @param {string} text
 * @param {Tone} tone
 */
function barLine(label, share, text, tone) {
  const bar = shaded(make("div", { className: "bar" }), share, tone);
  return make("tr", {}, make("th", {}, label), make("td", {}, bar), make("td", {}, text));
}
