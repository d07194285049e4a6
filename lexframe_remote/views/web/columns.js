/** What the grid's cells say: top tokens, one token's probability or rank, or a difference. */

import { decimal, signed } from "./dom.js";

/**
 * A token's place among the top ones and its probability, or nulls where it is not among them.
 * @param {Grid} grid
 * @param {number} id
 * @returns {Tracked}
 */
export function trackedOrListed(grid, id) {
  const tracked = grid.tracked.find((each) => each.id === id);
  const ranks = grid.ids.map((row) => row.map((ids) => ids.indexOf(id) + 1 || null));
  const probs = grid.probs?.map((row, i) =>
    row.map((top, j) => top[(ranks[i][j] ?? 0) - 1] ?? null),
  );
  return tracked ?? { id, name: grid.names[id], firstOf: null, probs: probs ?? null, ranks };
}

/**
 * @param {Grid} grid
 * @param {number} column
 * @param {Tracked | undefined} followed
 * @param {string} measure
 * @returns {Column}
 */
export function columnOf(grid, column, followed, measure) {
  const answer = grid.output.ids[column][0];
  const probability = grid.output.probs[column][0];
  const text = grid.names[answer];
  return {
    head: grid.inputs[column],
    under: String(grid.positions[column]),
    output: { text, shade: probability, tone: "top", hint: `${text} ${decimal(probability)}` },
    cell: (row) =>
      followed ? followedCell(followed, row, column, measure) : topCell(grid, row, column),
  };
}

/**
 * @param {Grid} before
 * @param {Grid} after
 * @param {number} column
 * @param {string} measure
 * @returns {Column}
 */
export function differenceOf(before, after, column, measure) {
  const [old, now] = [before, after].map((grid) => columnOf(grid, column, undefined, measure));
  const [wasFollowed, followed] = [before.tracked[0], after.tracked[0]];
  /** @param {number} row @returns {Cell} */
  function cell(row) {
    if (!followed) return changed(old.cell(row), now.cell(row));
    const byRank = isByRank(followed, measure);
    const [from, to] = [wasFollowed, followed].map(
      (each) => (byRank ? each.ranks : each.probs)?.[row][column],
    );
    if (from == null || to == null) return NOTHING;
    const gain = byRank ? rankShade(to) - rankShade(from) : to - from;
    return {
      text: byRank ? `${from}→${to}` : signed(gain, 3),
      shade: Math.abs(gain),
      tone: gain < 0 ? "down" : "up",
      hint: `${from} before, ${to} after`,
      isFaint: byRank ? from === to : Math.abs(gain) < 5e-4,
    };
  }
  return { ...now, output: changed(old.output, now.output), cell };
}

/**
 * @param {Grid} grid
 * @param {Tracked | undefined} followed
 * @param {string} measure
 */
export function legendOf(grid, followed, measure, isDifference = false) {
  if (!followed && isDifference) {
    return "The old and the new top token or, where it stays, the change in its probability.";
  }
  if (!followed) {
    const shade = grid.probs ? ", shaded by its probability" : "";
    return `Each state's top token${shade}. Bold where it is the model's own answer.`;
  }
  const what = `${isByRank(followed, measure) ? "rank" : "probability"} of ${followed.name}`;
  const first = followed.firstOf ? `, the first token of “${followed.firstOf.trim()}”` : "";
  return isDifference ? `How the edits change the ${what}${first}.` : `The ${what}${first}.`;
}

/** @type {Cell} */
const NOTHING = { text: "-", shade: 0, tone: "top", isFaint: true };

/**
 * @param {Grid} grid
 * @param {number} row
 * @param {number} column
 * @returns {Cell}
 */
function topCell(grid, row, column) {
  const top = grid.ids[row][column][0];
  if (top < 0) return NOTHING;
  const [text, probability] = [grid.names[top], grid.probs?.[row][column][0]];
  return {
    text,
    shade: probability ?? 0,
    tone: "top",
    hint: probability == null ? text : `${text} ${decimal(probability)}`,
    isAnswer: top === grid.output.ids[column][0],
  };
}

/**
 * @param {Tracked} followed
 * @param {number} row
 * @param {number} column
 * @param {string} measure
 * @returns {Cell}
 */
function followedCell(followed, row, column, measure) {
  const [rank, probability] = [followed.ranks[row][column], followed.probs?.[row][column]];
  if (rank === null) return NOTHING;
  const hint = probability == null ? `rank ${rank}` : `rank ${rank}, probability ${probability}`;
  const shade = isByRank(followed, measure) ? rankShade(rank) : (probability ?? 0);
  const text = isByRank(followed, measure) ? String(rank) : decimal(probability);
  return { text, shade, tone: "followed", hint, isFaint: shade < 5e-4 };
}

/**
 * @param {Cell} old
 * @param {Cell} now
 * @returns {Cell}
 */
function changed(old, now) {
  const hint = `${old.hint} before, ${now.hint} after`;
  if (old.text !== now.text) {
    return { text: `${old.text}→${now.text}`, shade: 0.6, tone: "followed", hint };
  }
  const gain = now.shade - old.shade; // a top token's shade is its probability
  if (Math.abs(gain) < 0.005) return { ...NOTHING, text: now.text, hint };
  const tone = gain < 0 ? "down" : "up";
  return { text: `${now.text} ${signed(gain)}`, shade: Math.abs(gain), tone, hint };
}

/**
 * @param {Tracked} followed
 * @param {string} measure
 */
function isByRank(followed, measure) {
  return measure === "rank" || !followed.probs;
}

/** Full at rank 1, and gone by rank 1,000. @param {number} rank */
function rankShade(rank) {
  return Math.max(0, 1 - Math.log10(rank) / 3) ** 2;
}
