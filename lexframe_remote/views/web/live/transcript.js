/** What was said and written, each part with how it came about. */

import { button, byId, fill, make, notice, quiet } from "../parts/dom.js";
import { range } from "../parts/numbers.js";
import { need } from "./answers.js";
import { tell, waiting } from "./notices.js";
import { callOf } from "./questions.js";
import { choose, state, UNWRITTEN, update } from "./state.js";
import {
  messages,
  needTokens,
  prefill,
  storedWriting,
  typedPrompt,
  withWriting,
  writingOf,
} from "./texts.js";
import {
  hasEnded,
  isUnderItsEdits,
  isWriting,
  startWriting,
  stopWriting,
  writeAgain,
} from "./writing.js";

/**
 * The reply as it is shown, to become a turn. It is null if its text is not known.
 * @type {Turn[] | null}
 */
let shownReply = null;

/** Returns whether it was sent. @param {string} content */
export function sendMessage(content) {
  const reply = state.reply.ids.length ? shownReply : [];
  if (!reply) {
    tell("The last reply has not been read, so nothing can follow it yet. Wait, or clear it.");
    return false;
  }
  const turns = [...state.turns, ...reply, { role: "user", content }];
  startWriting({ turns, reply: UNWRITTEN, position: -1 });
  return true;
}

/**
 * @param {About} about
 * @param {(Spelt & Chosen & {standings: Standing[]}) | undefined} text left out if it cannot be read
 */
export function drawTranscript(about, text) {
  const all = state.isChat && state.turns.length ? messages() : [];
  const said = all.slice(0, prefill() ? -1 : undefined).map((turn, index) => {
    const [start, stop] = text?.tokens.turns[index] ?? [0, 0];
    const isWhole = text?.tokens.pieces.slice(start, stop).join("").includes(turn.content.trim());
    const words = text && isWhole ? wordsOf(text, start, stop) : [turn.content];
    const ofOther = turn.model && turn.model !== about.model && `Written by ${turn.model}.`;
    const marks = [ofOther, otherSystem(turn.system), ...(turn.marks ?? [])];
    return row(turn.role, make("div", {}, paragraph(words), marksOf(marks)));
  });
  const pane = byId("transcript");
  fill(pane, ...said, ...writtenRows(about, text));
  const size = `${all.length} ${storedWriting().ids.length} ${pane.scrollHeight}`;
  if (pane.dataset.size !== size) pane.scrollTop = pane.scrollHeight;
  pane.dataset.size = size;
}

/**
 * @param {About} about
 * @param {(Spelt & Chosen & {standings: Standing[]}) | undefined} text
 */
function writtenRows(about, text) {
  const [stored, writing] = [storedWriting(), writingOf(about)];
  const clear = button("Clear", () => {
    stopWriting();
    update({ ...withWriting(UNWRITTEN), showsEnd: false });
  });
  const actions = make("div", { className: "row" }, button("Write again", writeAgain), clear);
  shownReply = writing.ids.length && !text ? null : [];
  if (stored.ids.length && !writing.ids.length) {
    const who = stored.model === about.model ? "the model before it changed" : stored.model;
    return [notice(`What ${who || "another model"} wrote here is left out.`), actions];
  }
  if (!writing.ids.length) return prefill() ? [row("assistant", paragraph([prefill()]))] : [];
  return text ? [writtenRow(text, writing, actions)] : [actions];
}

/**
 * @param {Spelt & Chosen & {standings: Standing[]}} text
 * @param {Writing} writing
 * @param {Node} actions
 */
function writtenRow(text, writing, actions) {
  const { about, tokens } = text;
  const { prefill, system } = writing;
  const stop = tokens.ids.length - Number(hasEnded(tokens));
  const marks = marksOfWriting(writing);
  const content = prefill + tokens.pieces.slice(tokens.typed, stop).join("");
  const unfinished = !hasEnded(tokens) && "It was stopped before its end.";
  const kept = [...marks, ...(unfinished ? [unfinished] : [])];
  shownReply = [{ role: "assistant", content, model: about.model, system, marks: kept }];
  const words = make("span", { id: "written" }, ...wordsOf(text, tokens.typed, stop));
  const start = prefill ? wordsOf(text, tokens.turns.at(-1)?.[0] ?? 0, tokens.typed) : [];
  const isKnown = !text.standings.some(({ isAwaited }) => isAwaited);
  const isStale = isKnown && !isUnderItsEdits(text, text.standings);
  const ending = state.isChat ? !isWriting() && unfinished : !unfinished && "The model ended here.";
  const own = make(
    "div",
    {},
    paragraph([...start, words]),
    marksOf([otherSystem(system), ...marks, ending]),
    isStale && notice("It was written under other edits than those that are on."),
    actions,
  );
  const sides = make("div", { className: "sides" }, own, plainSide(writing));
  return state.isChat ? row("assistant", sides) : sides;
}

/**
 * How it was written, which stays true whatever is changed later.
 * @param {Writing} writing
 */
function marksOfWriting({ under, isMixed, temperature, prefill }) {
  return [
    under.length ? `Written${isMixed ? " in part" : ""} under: ${under.join("; ")}.` : "",
    prefill && `Prefilled with “${prefill}”.`,
    temperature ? `Sampled at temperature ${temperature}.` : "",
  ].filter(Boolean);
}

/** @param {string | undefined} system the one that a reply was written after */
function otherSystem(system) {
  const differs = state.isChat && system !== undefined && system !== state.system;
  return differs && "Written after another system prompt.";
}

/**
 * Beside a text that was written under edits, as many tokens without them.
 * @param {Writing} writing
 */
function plainSide({ ids, under, temperature, prefill }) {
  if (!under.length) return null;
  const drawn = temperature ? { temperature, seed: 0 } : {};
  const call = callOf("generate", { prompt: typedPrompt(), max_new_tokens: ids.length, ...drawn });
  /** @type {Answer<Reply>} */
  const answer = isWriting() ? {} : need(call, "unedited");
  const tokens = answer.value && needTokens(typedPrompt(), answer.value.ids).value;
  const words = tokens?.pieces.slice(tokens.typed, hasEnded(tokens) ? -1 : undefined);
  const plain = words && make("span", { id: "unedited" }, words.join(""));
  const mark = `Without the edits${temperature ? ", in another draw" : ""}.`;
  return make("div", {}, ...(plain ? [paragraph([prefill, plain])] : waiting(answer)), quiet(mark));
}

/**
 * @param {Spelt & Chosen} text
 * @param {number} start
 * @param {number} stop
 */
function wordsOf({ tokens, position }, start, stop) {
  return range(start, stop).map((at) => {
    const className = at === position ? "word chosen" : "word";
    return make("span", { className, onclick: () => choose({ position: at }) }, tokens.pieces[at]);
  });
}

/** @param {string} role @param {Node} body */
function row(role, body) {
  return make("div", { className: "turn" }, make("b", {}, role), body);
}

/** @param {(Node | string)[]} words */
function paragraph(words) {
  return make("p", { className: "text", dir: "auto" }, ...words);
}

/** @param {(string | false | undefined)[]} marks */
function marksOf(marks) {
  return marks.some(Boolean) && make("p", { className: "marks" }, marks.filter(Boolean).join(" "));
}
