/** The prompt: typing it, the examples, and its tokens. */

import { byId, field, fill, make, shadedBySign } from "./dom.js";
import { windowAround } from "./grid.js";
import { adjust, state, USUAL, update } from "./state.js";
import { sendMessage, stopWriting } from "./writing.js";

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
  },
  "A repeat": { prompt: "river lamp seven oak cloud river lamp seven oak" },
  "A typo": { prompt: "The langauge of the land of the pyramids", method: "broadcast" },
};
const PAUSE_MILLISECONDS = 500;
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
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    submit();
  };
  box.oninput = () => {
    clearTimeout(typingTimer);
    if (isLive && box.value.trim()) typingTimer = setTimeout(submit, PAUSE_MILLISECONDS);
  };
  byId("continue").addEventListener("click", () => state.isChat || submit());
  field("chat").onchange = () => {
    stopWriting();
    update({ isChat: field("chat").checked, turns: [], written: [], position: -1 });
  };
  const examples = field("examples");
  examples.append(
    new Option("Examples…", ""),
    ...Object.keys(EXAMPLES).map((name) => new Option(name)),
  );
  examples.onchange = () => {
    stopWriting();
    fill(byId("page-error"));
    drawnPrompt = box.value;
    const method = state.method === "broadcast" ? USUAL.method : state.method;
    update({ ...USUAL, method, ...EXAMPLES[examples.value] });
    examples.value = "";
  };
}

/** The box keeps what is being typed, unless the state's own prompt has changed. @param {About} [about] */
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
export function drawTokens({ tokens, position }, shades) {
  const count = tokens.ids.length;
  const { start, stop } = windowAround(position, count);
  const largest = Math.max(0, ...shades.map((value) => Math.abs(value ?? 0)));
  const chips = tokens.shown.map((text, at) => {
    const title = `position ${at}${shades[at] == null ? "" : `: ${shades[at].toFixed(3)}`}`;
    const chip = make("span", { title, onclick: () => adjust({ position: at }) }, text);
    chip.classList.toggle("chosen", at === position);
    chip.classList.toggle("written", at >= count - state.written.length);
    chip.classList.toggle("faint", !shades.length && (at < start || at >= stop));
    return shadedBySign(chip, shades[at] ?? 0, largest);
  });
  const strip = byId("tokens");
  fill(strip, ...chips);
  if (strip.dataset.position !== `${position}`)
    chips[position].scrollIntoView({ block: "nearest" });
  strip.dataset.position = `${position}`;
}

function submit() {
  clearTimeout(typingTimer);
  if (state.isChat) {
    if (box.value && sendMessage(box.value)) box.value = "";
  } else if (box.value === state.prompt) {
    update({});
  } else {
    stopWriting();
    drawnPrompt = box.value;
    update({ prompt: box.value, written: [], position: -1 });
  }
}
