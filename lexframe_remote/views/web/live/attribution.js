/** What caused a token: the effect of each head, attention and MLP at the chosen position. */

import { button, fill, heading, make, quiet, switcher } from "../parts/dom.js";
import { drawHeadMap, largest } from "../parts/effects.js";
import { need } from "./answers.js";
import { addEdit } from "./edits.js";
import { remarks, waiting } from "./notices.js";
import { callOf, editsFor, needCalibrated, shownEdits } from "./questions.js";
import { textOfCell } from "./reading.js";
import { adjust, state, update } from "./state.js";
import { downloads } from "./takeaway.js";

/** @type {[string, string][]} */
const EFFECTS = [
  ["native", "Through later layers"],
  ["order1", "At order 1"],
  ["direct", "Direct"],
];
const headMap = make("div", { id: "head-map", className: "grid small" });

/** @typedef {{name: string, value: number, isHead: boolean}} Component */

/**
 * @param {HTMLElement} panel
 * @param {Scene} scene
 * @param {number} target
 * @param {() => Node | null} fate as for the ledger
 */
export function drawAttribution(panel, scene, target, fate) {
  const choice = switcher("Effect", EFFECTS, state.effect, (effect) => update({ effect }));
  const { call, answer } = needEffects(scene, target);
  const found = answer.value;
  if (!found) return fill(panel, choice, ...waiting(answer));
  const components = found.blocks.flatMap((_, row) => componentsOf(found, row));
  const findings = components.map(({ name, value, isHead }) => ({
    name,
    value,
    isHead,
    note: Math.abs(value) < found.under ? "~" : undefined,
    actions: [
      isHead && button("Attention", () => showHead(name), `Attention of ${name}`),
      ablating(scene, name),
    ],
  }));
  const [heads, wholes] = [true, false].map((are) =>
    findings.filter(({ isHead }) => isHead === are),
  );
  // Heads have a scale of their own, since the MLPs would hide them.
  const map = { blocks: found.blocks, effects: found.head_effects ?? [], under: found.under };
  const chooseHead = (/** @type {string} */ head) => adjust({ head });
  fill(
    panel,
    choice,
    heading(`Effects on ${found.title}`, `whose centred logit is ${found.base.toFixed(2)}`),
    fate(),
    largest(heads, 6),
    largest(wholes, 3),
    heads.length > 0 && heading("Blocks by heads", "Enter or a double click shows attention"),
    heads.length > 0 && drawHeadMap(headMap, map, chosenHead(scene), chooseHead, showHead),
    found.noiseNote && quiet(found.noiseNote),
    ...remarks(answer),
    quiet(`Names count blocks from 0: block 9 writes layer 10. ${found.caption}`),
    downloads(call),
  );
}

/**
 * Unless one was chosen, the first of the block that writes the chosen layer.
 * @param {Scene} scene
 */
export function chosenHead({ about, layer }) {
  const isKnown = /^\d+\.\d+$/.test(state.head) && Number.parseInt(state.head, 10) < about.depth;
  return isKnown ? state.head : `${Math.max(0, layer - 1)}.0`;
}

/** @param {Scene} scene @param {string} layer a component's name */
export function ablating(scene, layer) {
  const ablate = () => addEdit(scene, { kind: "Ablate", layer }, scene.position);
  return button("Ablate", ablate, `Ablate ${layer}`);
}

/**
 * A model whose heads cannot be told apart refuses them, and then shows its whole attention.
 * @param {Scene} scene
 * @param {number} target
 * @returns {{call: Call, answer: Answer<Attribution>}}
 */
function needEffects(scene, target) {
  const { prompt, ids } = textOfCell(scene);
  const edits = editsFor(shownEdits(scene), ids);
  const given = { prompt, target, position: scene.position, method: state.effect, edits };
  const call = callOf("attribute", { ...given, heads: true });
  /** @type {Answer<Attribution>} */
  const answer = needCalibrated(scene.about, call, "attribution");
  if (!answer.lasts || !answer.error) return { call, answer };
  const whole = callOf("attribute", given);
  return { call: whole, answer: { ...need(whole, "attribution"), warnings: [answer.error] } };
}

/**
 * @param {Attribution} found
 * @param {number} row
 * @returns {Component[]}
 */
function componentsOf({ blocks, parts, effects, head_effects }, row) {
  const heads =
    head_effects?.[row].map((value, head) => ({ name: head, value, isHead: true })) ?? [];
  const hasHeads = heads.some(({ value }) => value !== null);
  const wholes = (hasHeads ? ["mlp"] : ["attention", "mlp"]).map((name) => ({
    name,
    value: effects[row][parts.indexOf(name)],
    isHead: false,
  }));
  return [...heads, ...wholes].flatMap(({ name, value, isHead }) =>
    value === null ? [] : [{ name: `${blocks[row]}.${name}`, value, isHead }],
  );
}

/** @param {string} head */
function showHead(head) {
  update({ tab: "attention", head });
}
