/** The model writes one token at a time. Each is read, and that reading gives the next. */

import { windowAround } from "../parts/grid.js";
import { need, takeModel } from "./answers.js";
import { tell } from "./notices.js";
import { callOf, editsFor, needCalibrated, readingCall } from "./questions.js";
import { adjust, state, UNWRITTEN, update } from "./state.js";
import { hasPrompt, prefill, startOf, storedWriting, withWriting, writingOf } from "./texts.js";

const [TOKENS_OF_A_TEXT, TOKENS_OF_A_REPLY] = [16, 64];
let tokensLeft = 0;
let seed = 0;
let isStarting = false;

export function isWriting() {
  return tokensLeft > 0;
}

export function stopWriting() {
  tokensLeft = 0;
}

/** How many tokens one press of a button writes. */
export function lengthOfWriting() {
  return state.length || (state.isChat ? TOKENS_OF_A_REPLY : TOKENS_OF_A_TEXT);
}

export function continueWriting() {
  if (hasPrompt()) startWriting({});
  else
    tell(
      `There is nothing to continue. ${state.isChat ? "Send a message" : "Type a prompt"} first.`,
    );
}

export function writeAgain() {
  startWriting(withWriting(UNWRITTEN));
}

/**
 * The grid goes along with the text's end, and the selection stays.
 * @param {Partial<State>} changes
 */
export function startWriting(changes) {
  tokensLeft = lengthOfWriting();
  isStarting = true;
  seed = Math.floor(Math.random() * 2 ** 31);
  update({ ...changes, showsEnd: true });
}

/** Whether the model has written its end. @param {Tokens} tokens */
export function hasEnded({ ids, typed, ended }) {
  return ended && ids.length > typed;
}

/**
 * Whether the edits that act before the last token are those that the text was written under.
 * @param {Spelt} text
 * @param {Standing[]} standings
 */
export function isUnderItsEdits({ about, tokens }, standings) {
  const { under, isMixed } = writingOf(about);
  return !isMixed && `${titlesBefore(standings, tokens.ids.length - 1)}` === `${under}`;
}

/** Takes the next token, once the last one has been read under the edits. @param {Scene} scene */
export function writeOn(scene) {
  if (isWriting() && hasEnded(scene.tokens)) {
    stopWriting();
    if (isStarting) tell("The model has ended its text. Write again starts it anew.");
  }
  if (!isWriting()) return;
  const { value: next, error } = needNextToken(scene);
  if (error) {
    stopWriting();
    return tell(`The model cannot write on. ${error}`);
  }
  takeModel();
  if (next === undefined) return;
  const { about, tokens, standings } = scene;
  const [stored, before] = [storedWriting(), writingOf(about)];
  const under = titlesBefore(standings, tokens.ids.length);
  const isMixed = before.ids.length > 0 && !isUnderItsEdits(scene, standings);
  const writing = {
    ids: [...before.ids, next],
    by: about.identity,
    model: about.model,
    under: isMixed ? [...new Set([...before.under, ...under])] : under,
    isMixed,
    temperature: Math.max(before.temperature, state.temperature),
    system: before.ids.length || !state.isChat ? before.system : state.system,
    prefill: prefill(),
  };
  // After the browser has shown this reading.
  setTimeout(() => {
    if (!isWriting() || storedWriting() !== stored) return;
    tokensLeft -= 1;
    isStarting = false;
    adjust(withWriting(writing));
  });
}

/**
 * @param {Scene} scene
 * @returns {Answer<number>}
 */
function needNextToken(scene) {
  const count = scene.tokens.ids.length;
  const text = startOf(scene.tokens, count);
  const edits = editsFor(scene.edits, text.ids);
  const positions = `${windowAround(count - 1, count).start}:${count}`;
  /** @type {Answer<Grid>} */
  const read = needCalibrated(scene.about, readingCall(scene, text, { positions, edits }));
  if (!read.value || !state.temperature)
    return { ...read, value: read.value?.output.greedy.at(-1) };
  const how = { max_new_tokens: 1, temperature: state.temperature, seed: seed + count };
  /** @type {Answer<Reply>} */
  const drawn = need(callOf("generate", { prompt: text.prompt, edits, ...how }));
  return { ...drawn, value: drawn.value?.ids[0] };
}

/**
 * Of the edits that act within so many tokens.
 * @param {Standing[]} standings
 * @param {number} count
 */
function titlesBefore(standings, count) {
  return standings.flatMap(({ placed, title }) => (placed && placed.position < count ? title : []));
}
