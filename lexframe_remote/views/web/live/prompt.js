/** The prompt: typing it, the examples, and its tokens. */

import { byId, field } from "../parts/dom.js";
import { drawStrip } from "../parts/tokens.js";
import { fillMenu, listenToMenu } from "./menu.js";
import { tell } from "./notices.js";
import { windowOf } from "./reading.js";
import { choose, state, UNWRITTEN, USUAL, update } from "./state.js";
import { sendMessage } from "./transcript.js";
import { continueWriting, stopWriting } from "./writing.js";

/** Model-written. @type {Record<string, Partial<State>>} */
export const EXAMPLES = {
  "A fact": { prompt: "The Eiffel Tower is located in the city of" },
  "Two facts, to patch": {
    prompt: "The capital of France is the city of",
    second: "The capital of Japan is the city of",
    hasSecond: true,
  },
  "An indirect object": {
    prompt: "When Mary and John reached the station, John handed a ticket to",
    second: "When Mary and John reached the station, Mary handed a ticket to",
  },
  "A repeat": { prompt: "river lamp seven oak cloud river lamp seven oak" },
  "A typo": {
    prompt: "The langauge of the land of the pyramids",
    method: "broadcast",
    wordsOnly: true,
  },
};
export const PAUSE_MILLISECONDS = 500;
/** Of an Enter that ends a composition, in Safari. */
const COMPOSING_KEY = 229;
const box = field("prompt");
let typingTimer = 0;
let isLive = false;
let drawnPrompt = "";

export function listenToPrompt() {
  byId("asking").onsubmit = (event) => {
    event.preventDefault();
    submit();
  };
  box.onkeydown = (event) => {
    const isComposing = event.isComposing || event.keyCode === COMPOSING_KEY;
    if (event.key !== "Enter" || event.shiftKey || isComposing) return;
    event.preventDefault();
    submit();
  };
  box.oninput = () => {
    clearTimeout(typingTimer);
    if (isLive && box.value.trim()) typingTimer = setTimeout(takePrompt, PAUSE_MILLISECONDS);
  };
  byId("continue").onclick = () => {
    if (!state.isChat) takePrompt();
    continueWriting();
  };
  field("chat").onchange = () => {
    clearTimeout(typingTimer);
    stopWriting();
    update({ isChat: field("chat").checked, position: -1, secondPosition: -1 });
  };
  listenToMenu("examples");
  fillMenu(
    "examples",
    Object.entries(EXAMPLES).map(([name, example]) => [name, () => openExample(example)]),
  );
}

/**
 * The box keeps what is being typed, unless the state's own prompt has changed.
 * @param {About} [about]
 */
export function drawPrompt(about) {
  const prompt = state.isChat ? "" : state.prompt;
  if (prompt !== drawnPrompt) box.value = drawnPrompt = prompt;
  isLive = about?.remote === false && !state.isChat; // a remote question is a job in a shared queue
  box.placeholder = state.isChat ? "Write a message" : "Type a prompt";
  byId("read").textContent = state.isChat ? "Send" : "Read";
  byId("chatting").hidden = !about?.chat && !state.isChat;
  field("chat").checked = state.isChat;
}

/**
 * @param {Scene} scene
 * @param {Maybe[]} shades for each position, a signed value
 */
export function drawTokens(scene, shades) {
  const { tokens, position } = scene;
  const { start, stop } = windowOf(scene);
  const go = (/** @type {number} */ position) => choose({ position });
  drawStrip(byId("tokens"), tokens.shown, position, shades, go).forEach((chip, at) => {
    chip.classList.toggle("written", at >= tokens.typed);
    chip.classList.toggle("faint", !shades.length && (at < start || at >= stop));
  });
}

/** A conversation is kept for when Chat is ticked again. @param {Partial<State>} example */
function openExample(example) {
  stopWriting();
  drawnPrompt = box.value;
  const { system, turns, prefill, reply } = state;
  const method = state.method === "broadcast" ? USUAL.method : state.method;
  update({ ...USUAL, system, turns, prefill, reply, method, ...example });
}

function submit() {
  if (state.isChat) {
    if (!box.value) tell("Write a message first.");
    else if (sendMessage(box.value)) box.value = "";
    return;
  }
  const isNew = box.value !== state.prompt;
  takePrompt();
  if (isNew) return;
  if (!state.prompt) tell("Type a prompt first.");
  else if (state.continued.ids.length)
    tell("This prompt is read. Clear takes away what follows it.");
}

function takePrompt() {
  clearTimeout(typingTimer);
  if (box.value === state.prompt) return update({});
  stopWriting();
  drawnPrompt = box.value;
  update({ prompt: box.value, continued: UNWRITTEN, position: -1, showsEnd: false });
}
