/** Steering to a word or a phrase: its moves, and what the model then writes under all edits. */

import { notice, quiet } from "../parts/dom.js";
import { decimal } from "../parts/numbers.js";
import { need } from "./answers.js";
import { remarks } from "./notices.js";
import { callOf, editsFor } from "./questions.js";
import { commonStart, startOf } from "./texts.js";

export const UNDER_AN_EDGE = "an edge is ablated, which only the grid and writing can follow.";

/**
 * The moves are found for the text up to the position, under the edits above. Each acts only where
 * the text goes on with the phrase up to its own token.
 * @param {Spelt} text
 * @param {Edit} edit
 * @param {SteerChange} change
 * @param {number} position
 * @param {Placed[] | null} earlier
 * @returns {Partial<Standing>}
 */
export function needMoves({ tokens }, { isOnward }, change, position, earlier) {
  if (!earlier) return { isAwaited: true };
  if (earlier.some(({ isOfEdge }) => isOfEdge)) return { whyNot: UNDER_AN_EDGE };
  const start = startOf(tokens, position + 1);
  const call = callOf("steer", {
    prompt: start.prompt,
    toward: { kind: "Answer", text: change.toward },
    whole: true,
    layer: change.layer,
    direction: "fisher",
    method: "native",
    edits: editsFor(earlier, start.ids),
  });
  /** @type {Answer<Steering>} */
  const answer = need(call);
  const found = answer.value;
  if (!found) return answer.error ? { failure: answer } : { isAwaited: true };
  const strength = change.strength ?? 1;
  const moves = { kind: "Moves", steering: call.arguments, ...(strength !== 1 && { strength }) };
  const intended = [...start.ids, ...found.ids];
  /** @param {number[]} ids @returns {Json[]} */
  const sentFor = (ids) => {
    const shared = commonStart(ids, intended);
    const stop = found.places.filter((place) => position + place < shared).length;
    if (!stop) return [];
    if (!isOnward) return [stop === found.places.length ? moves : { ...moves, stop }];
    return [
      { ...moves, stop: 1, onward: true },
      ...(stop > 1 ? [{ ...moves, start: 1, stop }] : []),
    ];
  };
  const asFound = [...editsFor(earlier, start.ids), { kind: "Moves", steering: call.arguments }];
  const steered = {
    found,
    warnings: answer.warnings ?? [],
    prompt: start.prompt,
    intended,
    asFound,
  };
  return { placed: { position, isOfEdge: false, sentFor }, steered };
}

/**
 * What holds under all the edits that are on. The steering's own trial serves if they are its own.
 * @param {Steered} steered
 * @param {Placed[]} placed
 */
export function verdictOf({ found, warnings, prompt, intended, asFound }, placed) {
  const edits = editsFor(placed, intended.slice(0, -1));
  const isAsFound = JSON.stringify(edits) === JSON.stringify(asFound);
  const call = callOf("generate", { prompt, edits, max_new_tokens: found.ids.length });
  /** @type {Answer<{ids: number[], shown: string[]}>} */
  const answer = isAsFound ? { value: found.written } : need(call, "steered");
  if (!answer.value) return answer.error ? remarks(answer) : [quiet("Trying what it writes…")];
  const { ids, shown } = answer.value;
  const reached = commonStart(found.ids, ids);
  if (reached < found.ids.length) {
    const sofar = reached ? `${found.shown.slice(0, reached).join("")} and then ` : "";
    const instead = `${shown[reached] ?? "nothing"}, not ${found.shown[reached]}`;
    const cause = found.flipped ? "with the edits as they are now" : "so try another layer";
    const count = `${reached} of ${found.ids.length} tokens`;
    return [
      notice(`Missed: from here the model writes ${sofar}${instead}. That is ${count}, ${cause}.`),
    ];
  }
  const harm = isAsFound && ` The KL among the other tokens is ${decimal(found.kl)} nats in all.`;
  const said = quiet(`From here the model writes “${found.phrase}”.`, harm);
  return [said, ...(isAsFound ? remarks({ warnings }) : [])];
}
