/** An edit belongs to a token. It remembers that token's neighbours, and is found again by them. */

import { range } from "../parts/numbers.js";

const NEIGHBOURS = 8;

/**
 * @param {Tokens} tokens
 * @param {number} position
 * @returns {Anchor}
 */
export function anchorAt(tokens, position) {
  const { shown, typed } = tokens;
  return {
    position,
    token: shown[position],
    before: shown.slice(Math.max(0, position - NEIGHBOURS), position),
    after: shown.slice(position + 1, Math.min(typed, position + 1 + NEIGHBOURS)),
    isWritten: position >= typed,
  };
}

/**
 * Where its token stands now, or -1 if that is gone or could be either of two.
 *
 * A typed token may have moved, if half of its neighbours are still around it. A written one may
 * not, since a model that writes again repeats itself before it comes back to the same place.
 * @param {Anchor} anchor
 * @param {Tokens} tokens
 */
export function locate(anchor, tokens) {
  const there = anchorAt(tokens, anchor.position);
  const isUnmoved =
    there.token === anchor.token && JSON.stringify(there.before) === JSON.stringify(anchor.before);
  if (isUnmoved || anchor.isWritten) return isUnmoved ? anchor.position : -1;
  const candidates = range(0, tokens.typed).filter((at) => isAlike(tokens.shown[at], anchor.token));
  const scores = candidates.map((at) => {
    const { before, after } = anchorAt(tokens, at);
    return inCommon(before, anchor.before) + inCommon(after, anchor.after);
  });
  const best = Math.max(...scores);
  const isEnough = 2 * best >= anchor.before.length + anchor.after.length;
  const isAlone = scores.indexOf(best) === scores.lastIndexOf(best);
  return candidates.length && isEnough && isAlone ? candidates[scores.indexOf(best)] : -1;
}

/**
 * A text's first word gets a space once another is put before it.
 * @param {string} one
 * @param {string} other
 */
function isAlike(one, other) {
  return one.replace(/^␣(?=.)/, "") === other.replace(/^␣(?=.)/, "");
}

/**
 * The length of their longest common subsequence.
 * @param {string[]} ones
 * @param {string[]} others
 */
function inCommon(ones, others) {
  let lengths = range(0, others.length + 1).map(() => 0);
  for (const one of ones) {
    const next = [0];
    others.forEach((other, j) => {
      next.push(isAlike(one, other) ? lengths[j] + 1 : Math.max(lengths[j + 1], next[j]));
    });
    lengths = next;
  }
  return lengths[others.length];
}
