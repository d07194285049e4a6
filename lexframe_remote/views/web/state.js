/** What the person has chosen. It lives in the address, so reload and Back work. */

import { forgetFailures, redraw } from "./answers.js";

/** @type {State} */
export const USUAL = {
  prompt: "",
  isChat: false,
  turns: [],
  written: [],
  writtenUnder: "",
  method: "order1",
  compares: false,
  compared: ["logit", "order0", "order1"],
  followed: -1,
  measure: "probability",
  layer: -1,
  position: -1,
  tab: "tokens",
  effect: "native",
  head: "",
  edits: [],
  shows: "after",
  hasSecond: false,
  second: "",
  secondPosition: -1,
};

/** @type {State} */
export const state = { ...USUAL };

/** A step that Back undoes. @param {Partial<State>} changes */
export function update(changes) {
  record(changes);
  forgetFailures();
  redraw();
}

/** The same, while the page is being drawn. @param {Partial<State>} changes */
export function record(changes) {
  Object.assign(state, changes);
  if (address() !== location.hash) history.pushState(null, "", address());
}

/** A small step, such as choosing another cell. @param {Partial<State>} changes */
export function adjust(changes) {
  Object.assign(state, changes);
  redraw();
  history.replaceState(null, "", address());
}

/** Returns whether all of the address could be read. */
export function readAddress() {
  let isWhole = true;
  Object.assign(state, USUAL);
  for (const [name, text] of new URLSearchParams(location.hash.slice(1))) {
    const usual = USUAL[/** @type {keyof State} */ (name)];
    const value = typeof usual === "string" ? text : parsed(text);
    const fits = value?.constructor === usual?.constructor && Object.hasOwn(USUAL, name);
    if (fits) Object.assign(state, { [name]: value });
    else isWhole = false;
  }
  return isWhole;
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
