/** One head's attention: what the chosen position reads, and the whole pattern. */

import { need, remarks } from "./answers.js";
import { button, decimal, fill, make, quiet } from "./dom.js";
import { addEdit } from "./edits.js";
import { downloads, largest, waiting } from "./findings.js";
import { callOf, shownEdits } from "./questions.js";
import { state, update } from "./state.js";

const ROWS_SENT = 512;

/**
 * @param {HTMLElement} panel
 * @param {Scene} scene
 */
export function drawAttention(panel, scene) {
  const { position, tokens } = scene;
  const head = state.head || `${Math.max(0, scene.layer - 1)}.0`;
  const edits = shownEdits(scene);
  // Only the last rows of a long text are sent. It cannot be cut if edits may lie beyond.
  const isCut = !edits.length && tokens.ids.length - position > ROWS_SENT;
  const prompt = isCut ? tokens.ids.slice(0, position + 1) : scene.prompt;
  const call = callOf("attention", { prompt, heads: head, edits });
  /** @type {Answer<Pattern>} */
  const answer = need(call, "attention");
  const pattern = answer.value;
  const ablate = button(
    "Ablate",
    () => addEdit({ kind: "Ablate", layer: head }, position),
    `Ablate ${head}`,
  );
  const choice = make(
    "div",
    { className: "row" },
    ...chooser(head, scene.about.depth, pattern?.heads),
    ablate,
  );
  const weights = pattern?.weights.find((row) => row.length === position + 1);
  if (!pattern || !weights || weights.includes(null)) {
    const why = weights
      ? "This block has no attention weights."
      : "This position is too far back for the page.";
    fill(panel, choice, ...(pattern ? [quiet(why)] : waiting(answer)));
    return [];
  }
  const findings = weights.map((value, source) => {
    const name = `${tokens.shown[source]} (${source})`;
    const mask = () => addEdit({ kind: "Mask", layer: head, sources: source }, position);
    return {
      name,
      value: value ?? 0,
      actions: [position > 0 && button("Mask", mask, `Mask ${name}`)],
    };
  });
  fill(
    panel,
    choice,
    make("h3", {}, `Where ${pattern.head} attends`, make("small", {}, "also shaded on the prompt")),
    largest(findings, 8, decimal),
    make("h3", {}, "Its pattern", make("small", {}, "queries run down, and keys across")),
    picture(pattern.weights.filter((row) => row.length <= position + 1)),
    ...remarks(answer),
    downloads(call),
  );
  return weights;
}

/**
 * @param {string} name such as "9.9"
 * @param {number} blocks
 * @param {number | undefined} heads
 */
function chooser(name, blocks, heads) {
  const numbers = name.split(".");
  return ["Block", "Head"].map((label, part) => {
    const count = [blocks, heads ?? Number(numbers[1]) + 1][part];
    const options = Array.from({ length: count }, (_, n) => new Option(`${n}`));
    const list = make("select", { "data-key": label }, ...options);
    list.value = numbers[part];
    list.onchange = () => update({ head: numbers.with(part, list.value).join(".") });
    return make("label", {}, `${label} `, list);
  });
}

/** @param {Maybe[][]} rows */
function picture(rows) {
  const size = { width: rows[rows.length - 1].length, height: rows.length };
  const canvas = make("canvas", { ...size, role: "img", "aria-label": "The attention pattern" });
  const image = new ImageData(size.width, size.height);
  rows.forEach((row, query) => {
    row.forEach((weight, key) => {
      image.data.set([36, 150, 140, 255 * (weight ?? 0)], 4 * (query * size.width + key));
    });
  });
  canvas.getContext("2d")?.putImageData(image, 0, 0);
  return canvas;
}
