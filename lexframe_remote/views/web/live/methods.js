/** Choosing the methods. */

import { byId, field, fill, segments } from "../parts/dom.js";
import { fillMenu, listenToMenu } from "./menu.js";
import { state, update } from "./state.js";

const ALWAYS_SHOWN = ["logit", "order0", "order1", "order2"];

export function listenToMethods() {
  field("compare").onchange = () => {
    const compared = [...new Set([...state.compared, state.method])];
    update({ compares: field("compare").checked, compared });
  };
  listenToMenu("more-methods");
}

/** @param {About} about */
export function drawMethods({ methods }) {
  const pressed = state.compares ? state.compared : [state.method];
  const shown = methods.filter(({ name }) => ALWAYS_SHOWN.includes(name) || pressed.includes(name));
  /** @type {[string, string][]} */
  const choices = shown.map(({ name, title }) => [name, title]);
  fill(byId("methods"), ...segments(choices, pressed, choose));
  const more = methods.filter((each) => !shown.includes(each));
  fillMenu(
    "more-methods",
    more.map(({ name, title }) => [title, () => choose(name)]),
  );
  field("compare").checked = state.compares;
}

/** In a comparison, a method is added or taken away. @param {string} method */
function choose(method) {
  if (!state.compares) return update({ method });
  if (!state.compared.includes(method))
    return update({ method, compared: [...state.compared, method] });
  const compared = state.compared.filter((each) => each !== method);
  if (compared.length)
    update({ compared, method: state.method === method ? compared[0] : state.method });
}
