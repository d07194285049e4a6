/** The settings of writing: a chat's system prompt and prefill, the temperature and the length. */

import { byId, field } from "../parts/dom.js";
import { state, UNWRITTEN, update } from "./state.js";
import { storedWriting } from "./texts.js";
import { lengthOfWriting, stopWriting } from "./writing.js";

export function listenToSettings() {
  field("system").onchange = () => {
    stopWriting();
    update({ system: field("system").value, position: -1 });
  };
  field("prefill").onchange = () => update({ prefill: field("prefill").value });
  for (const name of ["temperature", "length"]) {
    field(name).onchange = () =>
      field(name).reportValidity() && update({ [name]: field(name).valueAsNumber || 0 });
  }
  byId("new-chat").onclick = () => {
    stopWriting();
    update({ turns: [], reply: UNWRITTEN, position: -1 });
  };
}

export function drawSettings() {
  byId("settings").hidden = !state.isChat && !storedWriting().ids.length;
  byId("settings").dataset.chat = `${state.isChat}`;
  const values = { ...state, length: lengthOfWriting() };
  for (const name of /** @type {const} */ (["system", "prefill", "temperature", "length"])) {
    if (field(name).dataset.drawn !== `${values[name]}`) field(name).value = `${values[name]}`;
    field(name).dataset.drawn = `${values[name]}`;
  }
}
