/** Where a token came from: the ledger, summed over the layers and shaded on the prompt. */

import { need, remarks } from "./answers.js";
import { button, fill, make, quiet } from "./dom.js";
import { addEdit, EVERY_LAYER } from "./edits.js";
import { downloads, largest, waiting } from "./findings.js";
import { callOf, needFitted, shownEdits } from "./questions.js";

/**
 * @param {HTMLElement} panel
 * @param {Scene} scene
 * @param {number} target
 */
export function drawLedger(panel, scene, target) {
  const { prompt, position, tokens } = scene;
  const call = callOf("ledger", { prompt, target, position, edits: shownEdits(scene) });
  const fitted = needFitted(scene, "order0");
  /** @type {Answer<Ledger>} */
  const answer = fitted.value ? need(call, "ledger") : { error: fitted.error, lasts: fitted.lasts };
  const ledger = answer.value;
  if (!ledger) {
    fill(panel, ...waiting(answer));
    return [];
  }
  const findings = tokens.shown.slice(0, position + 1).map((token, source) => {
    const byLayer = ledger.sources.map((row) => row[source] ?? 0);
    const sizes = byLayer.map(Math.abs);
    const name = `${token} (${source})`;
    const mask = () => addEdit({ kind: "Mask", layer: EVERY_LAYER, sources: source }, position);
    return {
      name,
      value: byLayer.reduce((sum, each) => sum + each, 0),
      note: `most in layer ${ledger.layers[sizes.indexOf(Math.max(...sizes))]}`,
      actions: [position > 0 && button("Mask", mask, `Mask ${name}`)],
    };
  });
  const unsplit = ledger.layers.filter((_, row) => ledger.unsplit[row]);
  fill(
    panel,
    make("h3", {}, `Where ${ledger.title} was read`, make("small", {}, "nats, over all layers")),
    largest(findings),
    unsplit.length > 0 &&
      make(
        "p",
        { className: "notice" },
        `These layers cannot be split, and are left out: ${unsplit.join(", ")}.`,
      ),
    ...remarks(answer),
    quiet(`The prompt is shaded by these sums. ${ledger.caption}`),
    downloads(call),
  );
  return findings.map(({ value }) => value);
}
