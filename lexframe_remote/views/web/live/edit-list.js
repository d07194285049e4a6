/** The list of edits, each with what became of it, and the box that steers. */

import {
  button,
  byId,
  checkbox,
  dropdown,
  field,
  fill,
  make,
  notice,
  quiet,
  segments,
} from "../parts/dom.js";
import { addEdit, replaceEdit, titleOf } from "./edits.js";
import { remarks, tell } from "./notices.js";
import { state, update } from "./state.js";
import { verdictOf } from "./steering.js";

const NONE_YET =
  "None yet. Ablate or mask from the views above, steer the chosen cell, or patch from a second prompt.";
const OF_THE_MEAN = "The mean is over 256 tokens of the bundled text.";
/** @type {[string, string][]} */
const SIDES = [
  ["before", "Before"],
  ["after", "After"],
  ["difference", "Difference"],
];

/** @param {Standing[]} [standings] left out where there is no text that could be read */
export function drawEditList(standings) {
  const all = standings ?? state.edits.map(withoutText);
  const placed = all.some(({ isAwaited }) => isAwaited)
    ? null
    : all.flatMap((each) => each.placed ?? []);
  const items = all.map((standing, index) => item(standing, index, placed));
  const wanted = items.length ? items : [make("li", { className: "quiet" }, NONE_YET)];
  // One that is as it was stays, so that a number can be typed while answers come.
  const old = [...byId("edits").children];
  fill(
    byId("edits"),
    ...wanted.map((each, at) => (each.isEqualNode(old[at] ?? null) ? old[at] : each)),
  );
  const choose = (/** @type {string} */ shows) => update({ shows });
  fill(byId("shows"), ...(items.length ? segments(SIDES, [state.shows], choose) : []));
}

/** @param {(Spelt & Chosen) | undefined} cell */
export function drawSteering(cell) {
  const token = cell && `${cell.tokens.shown[cell.position]} (${cell.position})`;
  fill(
    byId("steers-at"),
    cell && `A steer moves layer ${cell.layer}, to write the word after ${token}.`,
  );
  byId("steering").onsubmit = (event) => {
    event.preventDefault();
    if (!cell) return tell("There is no text to steer. Give a prompt first.");
    const toward = field("toward").value;
    addEdit(cell, { kind: "Steer", layer: cell.layer, toward }, cell.position);
  };
}

/** @param {Edit} edit @returns {Standing} */
function withoutText(edit) {
  return { edit, title: titleOf(edit), whyNot: edit.isOn ? "there is no text." : undefined };
}

/**
 * @param {Standing} standing
 * @param {number} index
 * @param {Placed[] | null} placed all that are, once they are known
 */
function item({ edit, title, whyNot, failure, isAwaited, movedFrom, steered }, index, placed) {
  const toggle = (/** @type {boolean} */ isOn) => replaceEdit(edit, { ...edit, isOn });
  const label = checkbox(title, edit.isOn, toggle, `on ${index}`);
  label.className = "grow";
  const remove = button("×", () => replaceEdit(edit, null), `Remove: ${title}`);
  return make(
    "li",
    { className: whyNot || failure ? "idle" : "", "data-edit": JSON.stringify(edit) },
    make("div", { className: "row" }, label, remove),
    make("div", { className: "row options" }, ...optionsOf(edit, index)),
    whyNot && notice(`Not applied: ${whyNot}`),
    movedFrom !== undefined && quiet(`It has moved with its token, from position ${movedFrom}.`),
    isAwaited && quiet("Finding the moves…"),
    ...(failure ? [quiet("Not applied."), ...remarks(failure)] : []),
    ...(steered && placed ? verdictOf(steered, placed) : []),
  );
}

/**
 * @param {Edit} edit
 * @param {number} index
 */
function optionsOf(edit, index) {
  const { change } = edit;
  const text = change.kind === "Steer" ? "at every later token" : "onward";
  const goOn = (/** @type {boolean} */ isOnward) => replaceEdit(edit, { ...edit, isOnward });
  const onward = edit.at && checkbox(text, edit.isOnward, goOn, `onward ${index}`);
  if (change.kind === "Patch") return [];
  if (change.kind === "Mask") return [onward];
  if (change.kind === "Steer") return [strengthOf(edit, change, index), onward];
  /** @type {[string, string][]} */
  const values = [
    ["zero", "to zero"],
    ["mean", "to its mean"],
  ];
  if (change.source) values.push(["source", "to the second prompt's"]);
  const list = dropdown(`Edit ${index + 1} ablates`, values, change.to ?? "zero", (to) =>
    replaceEdit(edit, { ...edit, change: { ...change, to: /** @type {AblatedTo} */ (to) } }),
  );
  return [list, onward, change.to === "mean" && quiet(OF_THE_MEAN)];
}

/**
 * @param {Edit} edit
 * @param {SteerChange} change
 * @param {number} index
 */
function strengthOf(edit, change, index) {
  const box = make("input", {
    ...{ type: "number", min: "-100", max: "100", step: "any", required: true },
    defaultValue: `${change.strength ?? 1}`,
    "data-key": `strength ${index}`,
  });
  box.onchange = () =>
    box.reportValidity() &&
    replaceEdit(edit, { ...edit, change: { ...change, strength: box.valueAsNumber } });
  return make("label", {}, "strength ", box);
}
