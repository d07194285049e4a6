/**
 * The texts that the model is given: what was typed, what it has written since, and their starts.
 */

import { need } from "./answers.js";
import { callOf } from "./questions.js";
import { state, UNWRITTEN } from "./state.js";

/**
 * A chat's messages, with the system prompt and the start of the reply if there are any.
 * @returns {Turn[]}
 */
export function messages() {
  const system = state.system ? [{ role: "system", content: state.system }] : [];
  const start = prefill() ? [{ role: "assistant", content: prefill() }] : [];
  return [...system, ...state.turns, ...start];
}

/** A reply keeps the start that it was given. The setting is for the next one. */
export function prefill() {
  if (!state.isChat || !state.turns.length) return "";
  return state.reply.ids.length ? state.reply.prefill : state.prefill;
}

export function hasPrompt() {
  return state.isChat ? state.turns.length > 0 : state.prompt !== "";
}

/** What was typed, without what the model has written since. @returns {Json} */
export function typedPrompt() {
  return state.isChat ? messages().map(({ role, content }) => ({ role, content })) : state.prompt;
}

/** In a chat, the second prompt stands in place of the last message. @returns {Json} */
export function secondPrompt() {
  if (!state.isChat) return state.second;
  const last = messages().findLastIndex(({ role }) => role === "user");
  return messages().map(({ role, content }, at) => ({
    role,
    content: at === last ? state.second : content,
  }));
}

/** What the address holds of a model's writing, whichever model's that is. */
export function storedWriting() {
  return state.isChat ? state.reply : state.continued;
}

/** Ids mean nothing to another model. @param {About} about */
export function writingOf(about) {
  return storedWriting().by === about.identity ? storedWriting() : UNWRITTEN;
}

/** @param {Writing} writing @returns {Partial<State>} */
export function withWriting(writing) {
  return state.isChat ? { reply: writing } : { continued: writing };
}

/**
 * @param {Json} prompt
 * @param {number[]} written
 * @returns {Answer<Tokens>}
 */
export function needTokens(prompt, written = []) {
  return need(callOf("tokenize", { prompt, written }));
}

/**
 * The first tokens of a text, as a prompt and as ids. They stay the same while the text grows.
 * @param {Tokens} tokens
 * @param {number} count
 * @returns {{prompt: Json, ids: number[]}}
 */
export function startOf(tokens, count) {
  const ids = tokens.ids.slice(0, count);
  if (count < tokens.typed) return { prompt: ids, ids };
  if (count === tokens.typed) return { prompt: typedPrompt(), ids };
  const written = ids.slice(tokens.typed);
  return { prompt: { kind: "Continued", prompt: typedPrompt(), ids: written }, ids };
}

/** How many first ids two texts share. @param {number[]} ones @param {number[]} others */
export function commonStart(ones, others) {
  const differs = ones.findIndex((id, at) => id !== others[at]);
  return differs < 0 ? ones.length : differs;
}
