/** One block's attention: all of its heads at the chosen position, and the chosen head in full. */

import { dropdown, fill, heading, make, quiet } from "../parts/dom.js";
import { largest } from "../parts/effects.js";
import { drawBlock, drawPattern, drawThumbnails, weightsOf } from "../parts/heads.js";
import { decimal, range, within } from "../parts/numbers.js";
import { need } from "./answers.js";
import { ablating, chosenHead } from "./attribution.js";
import { maskable } from "./ledger.js";
import { remarks, waiting } from "./notices.js";
import { callOf, editsFor, shownEdits } from "./questions.js";
import { textOfCell } from "./reading.js";
import { adjust, choose, update } from "./state.js";
import { downloads } from "./takeaway.js";
import { startOf } from "./texts.js";

/** Of a longer text only the last queries may be sent, so it is cut after the chosen one. */
const LONGEST_WHOLE_TEXT = 96;
const [thumbnails, block, pattern] = ["heads", "block", "pattern"].map((id) => make("div", { id }));

/**
 * @param {HTMLElement} panel
 * @param {Scene} scene
 */
export function drawAttention(panel, scene) {
  const { position, tokens } = scene;
  const [number, unit] = chosenHead(scene).split(".").map(Number);
  const isLong = tokens.typed > LONGEST_WHOLE_TEXT;
  const { prompt, ids } = isLong ? startOf(tokens, position + 1) : textOfCell(scene);
  const edits = editsFor(shownEdits(scene), ids);
  const call = callOf("attention", { prompt, layers: number + 1, edits });
  /** @type {Answer<Patterns>} */
  const answer = need(call, "attention");
  const patterns = answer.value;
  const head = `${number}.${patterns ? within(unit, patterns.heads) : unit}`;
  /** @type {[string, string][]} */
  const blocks = range(0, scene.about.depth).map((each) => [`${each}`, `Block ${each}`]);
  const list = dropdown("Block", blocks, `${number}`, (to) => update({ head: `${to}.${unit}` }));
  const choice = make(
    "div",
    { className: "row" },
    list,
    quiet(`Head ${head}`),
    ablating(scene, head),
  );
  const weights = patterns && weightsOf(patterns, head, position);
  if (!patterns || !weights || weights.every((weight) => weight === null)) {
    fill(
      panel,
      choice,
      ...(patterns ? [quiet("This head has no attention weights.")] : waiting(answer)),
    );
    return [];
  }
  const findings = weights.map((value, key) => ({
    ...maskable(scene, head, key),
    value: value ?? 0,
  }));
  const chosen = { head, query: position };
  const chooseHead = (/** @type {string} */ head) => adjust({ head });
  fill(
    panel,
    choice,
    drawThumbnails(thumbnails, patterns, head, chooseHead),
    heading("What each head reads from here", "in per cent"),
    drawBlock(block, patterns, chosen, chooseHead),
    heading(`Where ${head} attends`, "also shaded on the prompt"),
    largest(findings, 8, decimal),
    heading("Its pattern", "queries run down, and keys across"),
    drawPattern(pattern, patterns, chosen, (position) => choose({ position })),
    ...remarks(answer),
    downloads(callOf("attention", { prompt, heads: head, edits })),
  );
  return weights;
}
