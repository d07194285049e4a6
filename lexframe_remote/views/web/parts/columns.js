/** What a reading's cells say: top tokens, one token's probability or rank, or a difference. */

import { decimal, probability, signed } from "./numbers.js";

/** As many as there are colours. */
export const MOST_FOLLOWED = 4;
/** So many nats of KL or entropy get the fullest shade, in every grid. */
const FULL_NATS = 8;
/** @type {[string, string][]} */
export const COLOURS = [
  ["probability", "Shade: probability"],
  ["kl", "Shade: KL"],
  ["entropy", "Shade: entropy"],
];
/** @type {Record<string, string>} */
const SHADED_BY = {
  probability: "its probability",
  kl: `the KL from the model's output, up to ${FULL_NATS} nats`,
  entropy: `the entropy, up to ${FULL_NATS} nats`,
};
/** @type {Cell} */
export const NOTHING = { text: "-", shade: 0, tone: "top", isFaint: true };

/**
 * A token's place among the top ones and its probability, or nulls where it is not among them.
 * @param {Grid} grid
 * @param {number} id
 * @returns {Tracked}
 */
export function trackedOrListed(grid, id) {
  const tracked = grid.tracked.find((each) => each.id === id);
  if (tracked) return tracked;
  const places = grid.ids.map((row) => row.map((ids) => ids.indexOf(id) + 1 || null));
  const probs = grid.probs?.map((row, i) =>
    row.map((top, j) => top[(places[i][j] ?? 0) - 1] ?? null),
  );
  // A place among words alone is no rank.
  const ranks = grid.wordsOnly ? places.map((row) => row.map(() => null)) : places;
  return { id, name: grid.names[id] ?? `#${id}`, firstOf: null, probs: probs ?? null, ranks };
}

/**
 * A followed token has one colour wherever it stands.
 * @param {Look} look
 * @param {number} id
 * @returns {Tone}
 */
export function toneOf({ followed }, id) {
  return followed.includes(id) ? `followed${followed.indexOf(id) % MOST_FOLLOWED}` : "top";
}

/**
 * The columns of some of a reading's positions, by their numbers in it.
 * @param {Shown} shown
 * @param {Look} look
 * @param {number[]} columns
 * @returns {Column[]}
 */
export function columnsOf({ grid, before }, look, columns) {
  const [followed, was] = [grid, before].map((each) => each && mappedIn(each, look));
  return columns.map((column) => {
    /** @param {number} row */
    function cell(row) {
      if (followed && was) return followedChange(was, followed, row, column, look);
      if (followed) return followedCell(followed, row, column, look);
      if (!before) return topCell(grid, row, column, look.colour);
      return changed(topCell(before, row, column), topCell(grid, row, column));
    }
    const output = outputCell(grid, column);
    return {
      head: grid.inputs[column],
      under: String(grid.positions[column]),
      output: before ? changed(outputCell(before, column), output) : output,
      cell,
    };
  });
}

/**
 * One method's column in a comparison, which is wide enough for each top token's probability.
 * @param {Shown} shown
 * @param {Look} look
 * @param {number} column
 * @returns {Column}
 */
export function methodColumn(shown, look, column) {
  const [{ grid, before }, [own]] = [shown, columnsOf(shown, look, [column])];
  const numbers = before || mappedIn(grid, look) ? null : valuesOf(grid, look.colour);
  return {
    ...own,
    head: grid.title,
    under: `${own.head} (${own.under})`,
    cell: (row) => ({ ...own.cell(row), value: numbers?.(row, column)?.toFixed(2) }),
  };
}

/**
 * @param {Shown} shown
 * @param {Look} look
 */
export function legendOf({ grid, before }, look) {
  const followed = mappedIn(grid, look);
  if (!followed && before) {
    return "The old and the new top token or, where it stays, the change in its probability.";
  }
  if (!followed) {
    const shade = grid.probs
      ? `, shaded by ${SHADED_BY[look.colour] ?? SHADED_BY.probability}`
      : "";
    const what = grid.wordsOnly ? "word" : "token";
    return `Each state's top ${what}${shade}. Bold where it is the model's own answer.`;
  }
  const what = `${isByRank(followed, look) ? "rank" : "probability"} of ${followed.name}`;
  const first = followed.firstOf ? `, the first token of “${followed.firstOf.trim()}”` : "";
  const gaps = grid.tracked.includes(followed) ? "" : " A dash: it is not among the top tokens.";
  return `${before ? "How the edits change the" : "The"} ${what}${first}.${gaps}`;
}

/**
 * From which layer on the followed token, or else the model's answer, is the top one. A method
 * without probabilities is not about the answer.
 * @param {Grid} grid
 * @param {Look} look
 * @param {number} column
 */
export function arrivalOf(grid, look, column) {
  if (!grid.probs && !mappedIn(grid, look)) return "";
  const id = mappedIn(grid, look)?.id ?? grid.output.ids[column][0];
  const { name, ranks } = trackedOrListed(grid, id);
  const isOnTop = grid.ids.map((row, i) => row[column][0] === id || ranks[i][column] === 1);
  const [first, settled] = [isOnTop.indexOf(true), isOnTop.lastIndexOf(false) + 1];
  const top = grid.wordsOnly ? "the top word" : "on top";
  if (first < 0) return `${name} is ${top} at no layer.`;
  if (settled === isOnTop.length)
    return `${name} is first ${top} at layer ${grid.layers[first]}, and does not stay.`;
  const earlier = first < settled ? `, and first at ${grid.layers[first]}` : "";
  return `${name} is ${top} from layer ${grid.layers[settled]} on${earlier}.`;
}

/**
 * The followed token whose numbers fill the grid.
 * @param {Grid} grid
 * @param {Look} look
 */
export function mappedIn(grid, { followed, mapped }) {
  return followed.includes(mapped) ? trackedOrListed(grid, mapped) : undefined;
}

/**
 * @param {Grid} grid
 * @param {string} colour
 * @returns {(row: number, column: number) => Maybe | undefined}
 */
function valuesOf(grid, colour) {
  if (colour === "kl" || colour === "entropy") return (row, column) => grid[colour]?.[row][column];
  return (row, column) => grid.probs?.[row][column][0];
}

/**
 * @param {Grid} grid
 * @param {number} column
 * @returns {Cell}
 */
function outputCell(grid, column) {
  const [text, shade] = [grid.names[grid.output.ids[column][0]], grid.output.probs[column][0]];
  return { text, shade, tone: "top", hint: `${text} ${probability(shade)}` };
}

/**
 * @param {Grid} grid
 * @param {number} row
 * @param {number} column
 * @returns {Cell}
 */
function topCell(grid, row, column, colour = "probability") {
  const top = grid.ids[row][column][0];
  if (top < 0) return NOTHING;
  const [text, own] = [grid.names[top], grid.probs?.[row][column][0]];
  const isInNats = colour === "kl" || colour === "entropy";
  const value = valuesOf(grid, colour)(row, column) ?? 0;
  const nats = `KL ${decimal(grid.kl?.[row][column], 2)}, entropy ${decimal(grid.entropy?.[row][column], 2)}`;
  return {
    text,
    shade: isInNats ? Math.min(1, Math.max(0, value) / FULL_NATS) : value,
    tone: isInNats ? "nats" : "top",
    hint: own == null ? text : `${text} ${probability(own)}, ${nats}`,
    isAnswer: top === grid.output.ids[column][0],
  };
}

/**
 * @param {Tracked} followed
 * @param {number} row
 * @param {number} column
 * @param {Look} look
 * @returns {Cell}
 */
function followedCell(followed, row, column, look) {
  const [rank, own] = [followed.ranks[row][column], followed.probs?.[row][column]];
  const byRank = isByRank(followed, look);
  const value = byRank ? rank : own;
  if (value == null) return NOTHING;
  const hint = [rank && `rank ${rank}`, own != null && `probability ${own}`].filter(Boolean);
  const shade = byRank ? rankShade(value) : value;
  const text = byRank ? String(value) : probability(value);
  const tone = toneOf(look, followed.id);
  return { text, shade, tone, hint: hint.join(", "), isFaint: shade < 5e-4 };
}

/**
 * @param {Tracked} was
 * @param {Tracked} followed
 * @param {number} row
 * @param {number} column
 * @param {Look} look
 * @returns {Cell}
 */
function followedChange(was, followed, row, column, look) {
  const byRank = isByRank(followed, look);
  const [from, to] = [was, followed].map(
    (each) => (byRank ? each.ranks : each.probs)?.[row][column],
  );
  if (from == null || to == null) return NOTHING;
  const gain = byRank ? rankShade(to) - rankShade(from) : to - from;
  // Five digits of each are known.
  const isSeen = Math.abs(gain) > 1e-3 * Math.max(from, to);
  const change = isSeen ? `${gain > 0 ? "+" : ""}${probability(gain)}` : signed(gain, 3);
  return {
    text: byRank ? `${from}→${to}` : change,
    shade: Math.abs(gain),
    tone: gain < 0 ? "down" : "up",
    hint: `${from} before, ${to} after`,
    isFaint: byRank ? from === to : Math.abs(gain) < 5e-4,
  };
}

/**
 * @param {Cell} old
 * @param {Cell} now
 * @returns {Cell}
 */
function changed(old, now) {
  const hint = `Before: ${old.hint}. After: ${now.hint}`;
  if (old.text !== now.text) {
    return { text: `${old.text}→${now.text}`, shade: 0.6, tone: "changed", hint };
  }
  const gain = now.shade - old.shade; // a top token's shade is its probability
  if (Math.abs(gain) < 0.005) return { ...NOTHING, text: now.text, hint };
  const tone = gain < 0 ? "down" : "up";
  return { text: `${now.text} ${signed(gain)}`, shade: Math.abs(gain), tone, hint };
}

/**
 * @param {Tracked} followed
 * @param {Look} look
 */
function isByRank(followed, { measure }) {
  return measure === "rank" || !followed.probs;
}

/** Full at rank 1, and gone by rank 1,000. @param {number} rank */
function rankShade(rank) {
  return Math.max(0, 1 - Math.log10(rank) / 3) ** 2;
}
