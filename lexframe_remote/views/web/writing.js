/** Continuing the text, and chat. Each reading gives the model's top token, which is then read. */

import { button, byId, fill, make, quiet } from "./dom.js";
import { needReading, needTokens, positionsAround } from "./questions.js";
import { adjust, state, update } from "./state.js";

const [TOKENS_OF_A_TEXT, TOKENS_OF_A_REPLY] = [16, 64];
let tokensLeft = 0;
/** What the model has written, or null while that is not known. @type {string | null} */
let writtenText = "";

export function listenToWriting() {
  byId("continue").addEventListener("click", () => startWriting({}));
}

export function isWriting() {
  return tokensLeft > 0;
}

export function stopWriting() {
  tokensLeft = 0;
}

/** Returns whether it was sent. @param {string} content */
export function sendMessage(content) {
  if (writtenText === null) return false;
  const reply = state.written.length ? [{ role: "assistant", content: writtenText }] : [];
  startWriting({ turns: [...state.turns, ...reply, { role: "user", content }], written: [] });
  return true;
}

/** Takes the next token, once the last one has been read under the edits. @param {Scene} scene */
export function writeOn(scene) {
  if (scene.tokens.ended && state.written.length) stopWriting();
  if (!isWriting()) return;
  const positions = positionsAround(scene.tokens.ids.length - 1, scene.tokens);
  const { value, error } = needReading(scene, { positions, edits: scene.edits });
  if (error) stopWriting();
  if (!value) return;
  const [before, edits] = [state.written, editsInForce()];
  const writtenUnder = !before.length || state.writtenUnder === edits ? edits : "several";
  const written = [...before, value.output.greedy[value.positions.length - 1]];
  // After the browser has shown this reading.
  setTimeout(() => {
    if (!isWriting() || state.written !== before) return;
    tokensLeft -= 1;
    adjust({ written, writtenUnder });
  });
}

/** @param {Tokens} [tokens] of the whole text */
export function drawWritten(tokens) {
  const turns = state.isChat ? state.turns : [];
  fill(
    byId("turns"),
    ...turns.map(({ role, content }) => make("p", {}, make("b", {}, role), content)),
  );
  byId("turns").scrollTop = byId("turns").scrollHeight;
  const ids = tokens?.ended ? state.written.slice(0, -1) : state.written;
  writtenText = ids.length ? ((tokens && needTokens(ids).value?.text) ?? null) : "";
  if (writtenText === null) return;
  if (!state.written.length) return fill(byId("reply"));
  const isStale = state.writtenUnder !== editsInForce();
  fill(
    byId("reply"),
    make("p", { id: "written", className: "reply grow" }, writtenText),
    isStale && quiet("Written under other edits."),
    !isStale && tokens?.ended && quiet("The model ended here."),
    button("Write again", () => startWriting({ written: [] })),
    button("Clear", () => {
      stopWriting();
      update({ written: [], position: -1 });
    }),
  );
}

/** @param {Partial<State>} changes */
function startWriting(changes) {
  tokensLeft = state.isChat ? TOKENS_OF_A_REPLY : TOKENS_OF_A_TEXT;
  update({ ...changes, position: -1 });
}

function editsInForce() {
  const edits = state.edits.filter((edit) => edit.isOn);
  return edits.length ? JSON.stringify(edits) : "";
}
