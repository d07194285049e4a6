/** What caused a token: the effect of each head, attention and MLP at the chosen position. */

import { need, remarks } from "./answers.js";
import { button, fill, make, quiet, segments, shadedBySign, signed } from "./dom.js";
import { addEdit } from "./edits.js";
import { downloads, largest, waiting } from "./findings.js";
import { callOf, needFitted, shownEdits } from "./questions.js";
import { state, update } from "./state.js";

/** @type {[string, string][]} */
const EFFECTS = [
  ["native", "Through later layers"],
  ["order1", "At order 1"],
  ["direct", "Direct"],
];

/** @typedef {{name: string, value: number, isHead: boolean}} Component */

/**
 * @param {HTMLElement} panel
 * @param {Scene} scene
 * @param {number} target
 */
export function drawAttribution(panel, scene, target) {
  const choices = segments(EFFECTS, [state.effect], (effect) => update({ effect }));
  const choice = make("div", { className: "segments" }, ...choices);
  const { call, answer } = needEffects(scene, target);
  const found = answer.value;
  if (!found) return fill(panel, choice, ...waiting(answer));
  const byBlock = found.blocks.map((_, row) => componentsOf(found, row));
  const findings = byBlock.flat().map(({ name, value, isHead }) => ({
    name,
    value,
    isHead,
    note: Math.abs(value) < found.under ? "~" : undefined,
    actions: [
      isHead && button("Attention", () => showHead(name), `Attention of ${name}`),
      button(
        "Ablate",
        () => addEdit({ kind: "Ablate", layer: name }, scene.position),
        `Ablate ${name}`,
      ),
    ],
  }));
  fill(
    panel,
    choice,
    make(
      "h3",
      {},
      `Effects on ${found.title}`,
      make("small", {}, `whose centred logit is ${found.base.toFixed(2)}`),
    ),
    largest(
      findings.filter(({ isHead }) => isHead),
      6,
    ),
    largest(
      findings.filter(({ isHead }) => !isHead),
      3,
    ),
    map(found.blocks, byBlock, found.under),
    found.noiseNote ? quiet(found.noiseNote) : null,
    ...remarks(answer),
    quiet(`Names count blocks from 0: block 9 writes layer 10. ${found.caption}`),
    downloads(call),
  );
}

/**
 * A model whose heads cannot be told apart refuses them, and then shows its whole attention.
 * @param {Scene} scene
 * @param {number} target
 * @returns {{call: Call, answer: Answer<Attribution>}}
 */
function needEffects(scene, target) {
  const { prompt, position } = scene;
  const given = { prompt, target, position, method: state.effect, edits: shownEdits(scene) };
  const call = callOf("attribute", { ...given, heads: true });
  const { value, error, lasts } = needFitted(scene, state.effect);
  /** @type {Answer<Attribution>} */
  const answer = value ? need(call, "attribution") : { error, lasts };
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

/**
 * Heads alone, on a scale of their own, since the MLPs would hide them.
 * @param {number[]} blocks
 * @param {Component[][]} byBlock
 * @param {number} under effects smaller than this may be rounding
 */
function map(blocks, byBlock, under) {
  const heads = byBlock.map((row) => row.filter(({ isHead }) => isHead));
  const most = Math.max(0, ...heads.flat().map(({ value }) => Math.abs(value)));
  if (!most) return null;
  const lines = heads.map((row, index) => {
    const cells = row.map(({ name, value }) =>
      shadedBySign(
        make(
          "td",
          { title: `${name}: ${signed(value, 3)}`, onclick: () => showHead(name) },
          Math.abs(value) < under ? "~" : "",
        ),
        value,
        most,
      ),
    );
    return make("tr", {}, make("th", {}, blocks[index] % 5 ? "" : `${blocks[index]}`), ...cells);
  });
  const caption = make(
    "h3",
    {},
    "Blocks by heads",
    make("small", {}, `up to ±${most.toFixed(2)}; click a head`),
  );
  return make("div", {}, caption, make("table", { className: "map" }, ...lines.reverse()));
}

/** @param {string} head */
function showHead(head) {
  update({ tab: "attention", head });
}
