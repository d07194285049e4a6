/** Where a token came from: the ledger, summed over the layers and shaded on the prompt. */

import { button, fill, heading, notice, quiet } from "../parts/dom.js";
import { largest } from "../parts/effects.js";
import { anchorAt } from "./anchors.js";
import { addEdit, EVERY_LAYER } from "./edits.js";
import { remarks, waiting } from "./notices.js";
import { callOf, editsFor, needCalibrated, shownEdits } from "./questions.js";
import { textOfCell } from "./reading.js";
import { downloads } from "./takeaway.js";

/**
 * @param {HTMLElement} panel
 * @param {Scene} scene
 * @param {number} target
 * @param {() => Node | null} fate asks what the edits do to the target, and says it
 */
export function drawLedger(panel, scene, target, fate) {
  const { position, tokens } = scene;
  const { prompt, ids } = textOfCell(scene);
  const call = callOf("ledger", {
    prompt,
    target,
    position,
    edits: editsFor(shownEdits(scene), ids),
  });
  /** @type {Answer<Ledger>} */
  const answer = needCalibrated(scene.about, call, "ledger", "order0");
  const ledger = answer.value;
  if (!ledger) {
    fill(panel, ...waiting(answer));
    return [];
  }
  const findings = tokens.shown.slice(0, position + 1).map((_, source) => {
    const byLayer = ledger.sources.map((row) => row[source] ?? 0);
    const sizes = byLayer.map(Math.abs);
    return {
      ...maskable(scene, EVERY_LAYER, source),
      value: byLayer.reduce((sum, each) => sum + each, 0),
      note: `most in layer ${ledger.layers[sizes.indexOf(Math.max(...sizes))]}`,
    };
  });
  const unsplit = ledger.layers.filter((_, row) => ledger.unsplit[row]);
  fill(
    panel,
    heading(`Where ${ledger.title} was read`, "nats, over all layers"),
    fate(),
    largest(findings),
    unsplit.length > 0 &&
      notice(`These layers cannot be split, and are left out: ${unsplit.join(", ")}.`),
    ...remarks(answer),
    quiet(`The prompt is shaded by these sums. ${ledger.caption}`),
    downloads(call),
  );
  return findings.map(({ value }) => value);
}

/**
 * A source's name, and the button that hides it from the chosen position.
 * @param {Scene} scene
 * @param {string} layer a head, or every layer
 * @param {number} source
 */
export function maskable(scene, layer, source) {
  const { tokens, position } = scene;
  const name = `${tokens.shown[source]} (${source})`;
  const mask = () =>
    addEdit(scene, { kind: "Mask", layer, sources: anchorAt(tokens, source) }, position);
  return { name, actions: [position > 0 && button("Mask", mask, `Mask ${name}`)] };
}
