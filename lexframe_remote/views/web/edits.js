/** The list of edits, and each one as the server takes it. */

import { need, remarks } from "./answers.js";
import { button, byId, decimal, field, fill, make, quiet, segments } from "./dom.js";
import { callOf, needTokens, typedPrompt } from "./questions.js";
import { state, update } from "./state.js";

/** A mask in all layers, of which the embedding is none. */
export const EVERY_LAYER = "1:";

/**
 * @param {Change} change
 * @param {number} position
 * @param {Partial<State>} more
 */
export function addEdit(change, position, more = {}) {
  const edit = { change, position, isOn: true, isOnward: false };
  const isSame = (/** @type {Edit} */ other) =>
    other.position === position && JSON.stringify(other.change) === JSON.stringify(change);
  const shows = state.shows === "before" ? "after" : state.shows;
  update({ edits: [...state.edits.filter((other) => !isSame(other)), edit], shows, ...more });
}

/**
 * Draws the list. Returns the edits in force, or null while a steering edit is being found.
 * @param {Omit<Scene, "edits">} scene
 */
export function drawEdits(scene) {
  /** @type {{position: number, sent: Json}[]} */
  const inForce = [];
  let isWaiting = false;
  const items = state.edits.map((edit, index) => {
    const { change, position } = edit;
    if (!edit.isOn) return item(scene, index);
    if (position >= scene.tokens.ids.length) {
      return item(
        scene,
        index,
        make("p", { className: "notice" }, "Not applied: the text is shorter."),
      );
    }
    if (change.kind !== "Steer") {
      inForce.push({
        position,
        sent: { ...change, position: edit.isOnward ? `${position}:` : position },
      });
      return item(scene, index);
    }
    const earlier = inForce.filter((each) => each.position <= position).map((each) => each.sent);
    const call = isWaiting ? null : steeringCall(scene, change, position, earlier);
    /** @type {Answer<Steering>} */
    const found = call ? need(call) : {};
    if (found.error) return item(scene, index, quiet("Not applied."), ...remarks(found));
    if (!call || !found.value) {
      isWaiting = true;
      return item(scene, index, quiet("Finding the move…"));
    }
    inForce.push({ position, sent: { kind: "Steer", ...call.arguments } });
    const { title, verdict, kl, met } = found.value;
    const outcome = `To ${title}: ${verdict} KL among all other tokens: ${decimal(kl)}.`;
    return item(
      scene,
      index,
      make("p", { className: met ? "quiet" : "notice" }, outcome),
      ...remarks(found),
    );
  });
  const hint =
    "None yet. Ablate or mask from the views above, steer the chosen cell, or patch from a second prompt.";
  fill(byId("edits"), ...(items.length ? items : [make("li", { className: "quiet" }, hint)]));
  /** @type {[string, string][]} */
  const choices = [
    ["before", "Before"],
    ["after", "After"],
    ["difference", "Difference"],
  ];
  const choose = (/** @type {string} */ shows) => update({ shows });
  fill(byId("shows"), ...(items.length ? segments(choices, [state.shows], choose) : []));
  byId("steering").onsubmit = (event) => {
    event.preventDefault();
    addEdit({ kind: "Steer", layer: scene.layer, toward: field("toward").value }, scene.position);
  };
  return isWaiting ? null : inForce.map((each) => each.sent);
}

/**
 * Of the text up to the position alone, so that it stays the same while the text grows.
 * @param {Omit<Scene, "edits">} scene
 * @param {{layer: number, toward: string}} change
 * @param {number} position
 * @param {Json[]} edits
 */
function steeringCall({ tokens }, { layer, toward }, position, edits) {
  const typed = needTokens(typedPrompt()).value;
  if (!typed) return null;
  const prompt =
    position === typed.ids.length - 1 ? typedPrompt() : tokens.ids.slice(0, position + 1);
  const word = { kind: "Answer", text: toward };
  return callOf("steer", {
    prompt,
    toward: word,
    layer,
    direction: "fisher",
    method: "native",
    edits,
  });
}

/**
 * @param {Omit<Scene, "edits">} scene
 * @param {number} index
 * @param {Node[]} notes
 */
function item({ tokens }, index, ...notes) {
  const edit = state.edits[index];
  /** @param {"isOn" | "isOnward"} name */
  const checkbox = (name) =>
    make("input", {
      type: "checkbox",
      checked: edit[name],
      onchange: () => update({ edits: state.edits.with(index, { ...edit, [name]: !edit[name] }) }),
      "data-key": `${name} ${index}`,
    });
  const at = (/** @type {number} */ position) => `${tokens.shown[position] ?? ""} (${position})`;
  const title = `${titleOf(edit.change, at)} at ${at(edit.position)}`;
  const canGoOn = edit.change.kind === "Ablate" || edit.change.kind === "Mask";
  const line = make(
    "div",
    { className: "row" },
    make("label", { className: "grow" }, checkbox("isOn"), " ", title),
    canGoOn &&
      make("label", { title: "At every later position too" }, checkbox("isOnward"), " onward"),
    button("×", () => update({ edits: state.edits.toSpliced(index, 1) }), `Remove: ${title}`),
  );
  return make("li", {}, line, ...notes);
}

/**
 * @param {Change} change
 * @param {(position: number) => string} at
 */
function titleOf(change, at) {
  switch (change.kind) {
    case "Ablate":
      return `Ablate ${change.layer} to zero`;
    case "Mask":
      return `Mask ${at(change.sources)} from ${change.layer === EVERY_LAYER ? "all heads" : change.layer}`;
    case "Patch":
      return `Patch layer ${change.layer} from position ${change.source_position} of “${change.source}”`;
    case "Steer":
      return `Steer layer ${change.layer} toward “${change.toward}”`;
  }
}
