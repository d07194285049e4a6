/** Edits: making them, finding their tokens in the text, and each one as the server takes it. */

import { anchorAt, locate } from "./anchors.js";
import { state, update } from "./state.js";
import { needMoves } from "./steering.js";
import { commonStart, needTokens } from "./texts.js";

/** A mask in all layers, of which the embedding is none. */
export const EVERY_LAYER = "1:";
/** The first token is left out of a mean, since its writes are far larger than the others. */
const MEAN = { mean: { kind: "TypicalText" }, pool: "1:" };

/**
 * @param {Spelt} text
 * @param {Change} change
 * @param {number | null} position null for all of them
 * @param {Partial<State>} more
 */
export function addEdit({ about, tokens }, change, position, more = {}) {
  const at = position === null ? null : anchorAt(tokens, position);
  const edit = {
    change,
    at,
    model: about.model,
    isChat: state.isChat,
    isOn: true,
    isOnward: false,
  };
  const others = state.edits.filter((other) => !isSame(other, edit));
  const shows = state.shows === "before" ? "after" : state.shows;
  update({ edits: [...others, edit], shows, ...more });
}

/**
 * By what it is, since the list may have changed since it was drawn.
 * @param {Edit} edit
 * @param {Edit | null} replacement
 */
export function replaceEdit(edit, replacement) {
  const isKept = (/** @type {Edit} */ each) => !replacement || !isSame(each, replacement);
  const edits = state.edits.flatMap((each) =>
    isSame(each, edit) ? (replacement ?? []) : isKept(each) ? each : [],
  );
  update({ edits });
}

/**
 * An older address has positions alone. They are tied to the tokens that stand there.
 * @param {Spelt} text
 */
export function anchorOldEdits({ about, tokens }) {
  /** @param {Edit & {position?: number}} old @returns {Edit} */
  function anchored({ position, ...edit }) {
    if (position === undefined) return edit;
    const { change } = edit;
    const anchor = (/** @type {unknown} */ at) => anchorAt(tokens, Number(at));
    const own = change.kind === "Mask" ? { ...change, sources: anchor(change.sources) } : change;
    return { ...edit, change: own, at: anchor(position), model: about.model, isChat: state.isChat };
  }
  if (state.edits.some((edit) => "position" in edit)) state.edits = state.edits.map(anchored);
}

/**
 * What becomes of each edit in this text. Those after one that is awaited are awaited too.
 * @param {Spelt} text
 * @returns {Standing[]}
 */
export function standingsIn(text) {
  /** @type {Standing[]} */
  const standings = [];
  for (const edit of state.edits) {
    const isAwaited = standings.some((each) => each.isAwaited);
    const earlier = standings.flatMap((each) => each.placed ?? []);
    standings.push(standingOf(text, edit, isAwaited ? null : earlier));
  }
  return standings;
}

/**
 * @param {Edit} edit
 * @param {(anchor: Anchor) => number} [placeOf] by default where it was made
 */
export function titleOf({ change, at, isOnward }, placeOf = ({ position }) => position) {
  const token = (/** @type {Anchor} */ anchor) => `${anchor.token} (${placeOf(anchor)})`;
  const all = "to" in change && change.to === "source" ? "the prompt's positions" : "all positions";
  const where = at ? `at ${token(at)}${isOnward ? " and onward" : ""}` : `at ${all}`;
  switch (change.kind) {
    case "Ablate": {
      const to = { zero: "zero", mean: "its mean", source: `its value on “${change.sourceText}”` };
      return `Ablate ${change.layer} to ${to[change.to ?? "zero"]} ${where}`;
    }
    case "Mask": {
      const heads = change.layer === EVERY_LAYER ? "all heads" : change.layer;
      return `Mask ${token(change.sources)} from ${heads} ${where}`;
    }
    case "Patch": {
      const what = change.part ? `the ${change.part} of layer` : "layer";
      const from = `position ${change.source_position} of “${change.sourceText ?? change.source}”`;
      return `Patch ${what} ${change.layer} from ${from} ${where}`;
    }
    case "Steer": {
      const strength = (change.strength ?? 1) === 1 ? "" : ` times ${change.strength}`;
      return `Steer layer ${change.layer} toward “${change.toward}”${strength} ${where}`;
    }
  }
}

/**
 * @param {Spelt} text
 * @param {Edit} edit
 * @param {Placed[] | null} earlier null while some of them are awaited
 * @returns {Standing}
 */
function standingOf(text, edit, earlier) {
  const { about, tokens } = text;
  const { change, at } = edit;
  const idle = { edit, title: titleOf(edit) };
  if (!edit.isOn) return idle;
  if (edit.model !== about.model) return { ...idle, whyNot: `it was made on ${edit.model}.` };
  if (edit.isChat !== state.isChat)
    return {
      ...idle,
      whyNot: `it was made ${edit.isChat ? "in the chat" : "on the plain prompt"}.`,
    };
  const anchors = [at, change.kind === "Mask" && change.sources].flatMap((each) => each || []);
  const lost = anchors.find((anchor) => locate(anchor, tokens) < 0);
  if (lost) return { ...idle, whyNot: `the text no longer has that ${lost.token}.` };
  const position = at ? locate(at, tokens) : 0;
  const found = {
    edit,
    title: titleOf(edit, (anchor) => locate(anchor, tokens)),
    movedFrom: at && position !== at.position ? at.position : undefined,
  };
  if (change.kind === "Steer")
    return { ...found, ...needMoves(text, edit, change, position, earlier) };
  if (change.kind === "Ablate" && change.to === "source")
    return { ...found, ...fromSource(tokens, change) };
  const own =
    change.kind === "Mask" ? { ...change, sources: locate(change.sources, tokens) } : change;
  const sent = { ...fieldsOf(own, !at), position: at ? spanOf(edit, position) : "all" };
  /** @param {number[]} ids */
  const sentFor = (ids) => (!at || commonStart(ids, tokens.ids) > position ? [sent] : []);
  return { ...found, placed: { position, isOfEdge: isOfEdge(change), sentFor } };
}

/** @param {Edit} edit @param {number} position */
function spanOf({ isOnward }, position) {
  return isOnward ? `${position}:` : position;
}

/**
 * At one position a write is removed as attribution does it, and at all of them as a hook does.
 * @param {Exclude<Change, SteerChange | MaskChange> | {kind: "Mask", layer: string, sources: number}} change
 * @param {boolean} isEverywhere
 * @returns {Record<string, Json>}
 */
function fieldsOf(change, isEverywhere) {
  if (change.kind === "Mask") return change;
  if (change.kind === "Patch") {
    const { sourceText: _, ...fields } = change;
    return fields;
  }
  const hook = isEverywhere && !isOfEdge(change) && { propagate: true };
  return { kind: "Ablate", layer: change.layer, ...(change.to === "mean" && MEAN), ...hook };
}

/**
 * Each of the prompt's positions takes the source's write at the same one.
 * @param {Tokens} tokens
 * @param {AblateChange} change
 * @returns {Partial<Standing>}
 */
function fromSource(tokens, change) {
  const source = change.source ?? "";
  const { value, error } = needTokens(source);
  if (!value) return error ? { whyNot: error } : { isAwaited: true };
  if (value.typed !== tokens.typed)
    return { whyNot: `the prompt has ${tokens.typed} tokens, and that one ${value.typed}.` };
  /** @param {number[]} ids */
  function sentFor(ids) {
    const position = `0:${Math.min(ids.length, tokens.typed)}`;
    return [{ kind: "Patch", layer: change.layer, source, position }];
  }
  return { placed: { position: 0, isOfEdge: isOfEdge(change), sentFor } };
}

/** @param {{layer: string | number}} change */
function isOfEdge({ layer }) {
  return String(layer).includes("->");
}

/** @param {Edit} one @param {Edit} other */
function isSame(one, other) {
  const what = (/** @type {Edit} */ { change, at, model, isChat }) => [change, at, model, isChat];
  return JSON.stringify(what(one)) === JSON.stringify(what(other));
}
