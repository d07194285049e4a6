/** What the page says in words: of an answer, and of a step that had no other effect. */

import { button, byId, fill, make, notice, quiet } from "../parts/dom.js";
import { forgetFailures, redraw } from "./answers.js";

/** An answer's error, or its warnings. @param {Answer<unknown>} answer */
export function remarks({ error, lasts, warnings }) {
  if (!error) return (warnings ?? []).map((text) => notice(text));
  const again = button("Try again", () => {
    forgetFailures();
    redraw();
  });
  return [make("p", { className: "error", role: "alert" }, error, " ", !lasts && again)];
}

/** In the place of a view whose answer is not there. @param {Answer<unknown>} answer */
export function waiting(answer) {
  return answer.error ? remarks(answer) : [quiet("Working…")];
}

/** It stays until the next step, or until this is called without a text. @param {string} [text] */
export function tell(text) {
  const close = button("×", () => tell(), "Close this notice");
  fill(byId("told"), text && notice(make("span", { className: "grow" }, text), close));
}
