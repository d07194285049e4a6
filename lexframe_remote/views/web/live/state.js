/** What the person has chosen. It lives in the address, so reload and Back work. */

import { forgetFailures, redraw } from "./answers.js";
import { tell } from "./notices.js";

/** @type {Writing} */
export const UNWRITTEN = {
  ids: [],
  by: "",
  model: "",
  under: [],
  isMixed: false,
  temperature: 0,
  system: "",
  prefill: "",
};

/** @type {State} */
export const USUAL = {
  prompt: "",
  continued: UNWRITTEN,
  isChat: false,
  system: "",
  turns: [],
  prefill: "",
  reply: UNWRITTEN,
  temperature: 0,
  length: 0,
  method: "order0",
  compares: false,
  compared: ["logit", "order0", "order1"],
  followed: [],
  followedIn: "",
  mapped: -1,
  measure: "probability",
  colour: "probability",
  topK: 5,
  wordsOnly: false,
  layer: -1,
  position: -1,
  showsEnd: false,
  tab: "tokens",
  effect: "native",
  head: "",
  edits: [],
  shows: "after",
  hasSecond: false,
  second: "",
  secondPosition: -1,
  pairView: "grids",
  part: "state",
  patchMeasure: "effects",
  topEdges: 0,
};

/** @type {State} */
export const state = { ...USUAL };

/** Safari refuses more than 100 writes of the address in 30 seconds. */
const MILLISECONDS_BETWEEN_WRITES = 350;
let isAddressOwed = false;
let writeTimer = 0;

/** A step that Back undoes. @param {Partial<State>} changes */
export function update(changes) {
  tell();
  record(changes);
  forgetFailures();
  redraw();
}

/**
 * The same, while the page is being drawn. In a frame, Back is the notebook's.
 * @param {Partial<State>} changes
 */
export function record(changes) {
  if (isAddressOwed) writeAddress("replaceState");
  Object.assign(state, changes);
  if (address() !== location.hash) writeAddress(window === top ? "pushState" : "replaceState");
}

/** A small step, such as choosing another cell. @param {Partial<State>} changes */
export function adjust(changes) {
  tell();
  Object.assign(state, changes);
  redraw();
  isAddressOwed = true;
  if (!writeTimer) writeOwedAddress();
}

/** The selection is the person's own, and only they move it. @param {Partial<State>} cell */
export function choose(cell) {
  adjust({ ...cell, showsEnd: false });
}

/** Returns whether all of the address could be read. */
export function readAddress() {
  let isWhole = true;
  isAddressOwed = false;
  Object.assign(state, USUAL);
  for (const [name, text] of upgraded(new URLSearchParams(location.hash.slice(1)))) {
    const usual = USUAL[/** @type {keyof State} */ (name)];
    const value = typeof usual === "string" ? text : parsed(text);
    const fits = value?.constructor === usual?.constructor && Object.hasOwn(USUAL, name);
    if (fits) Object.assign(state, { [name]: value });
    else isWhole = false;
  }
  return isWhole;
}

/**
 * An older address has one followed token, and written ids of no known model.
 * @param {URLSearchParams} given
 */
function upgraded(given) {
  const [followed, written] = [given.get("followed") ?? "", given.get("written")];
  if (/^\d+$/.test(followed)) {
    given.set("followed", `[${followed}]`);
    given.set("mapped", followed);
  }
  if (written) {
    const writing = JSON.stringify({ ...UNWRITTEN, ids: parsed(written) });
    given.set(given.has("isChat") ? "reply" : "continued", writing);
  }
  for (const name of ["written", "writtenUnder"]) given.delete(name);
  return given;
}

function writeOwedAddress() {
  writeTimer = isAddressOwed ? setTimeout(writeOwedAddress, MILLISECONDS_BETWEEN_WRITES) : 0;
  if (isAddressOwed) writeAddress("replaceState");
}

/** @param {"pushState" | "replaceState"} how */
function writeAddress(how) {
  try {
    history[how](null, "", address());
    isAddressOwed = false;
  } catch {
    isAddressOwed = true;
    writeTimer ||= setTimeout(writeOwedAddress, MILLISECONDS_BETWEEN_WRITES);
  }
}

function address() {
  const changed = new URLSearchParams();
  for (const [name, value] of Object.entries(state)) {
    const isUsual =
      JSON.stringify(value) === JSON.stringify(USUAL[/** @type {keyof State} */ (name)]);
    if (!isUsual) changed.set(name, typeof value === "string" ? value : JSON.stringify(value));
  }
  return `#${changed}`;
}

/** @param {string} text */
function parsed(text) {
  try {
    return JSON.parse(text);
  } catch {
    return undefined;
  }
}

addEventListener("beforeunload", () => isAddressOwed && writeAddress("replaceState"));
