/** Choosing the methods, and the token to follow. */

import { need, remarks } from "./answers.js";
import { button, byId, field, fill, segments } from "./dom.js";
import { callOf, typedPrompt } from "./questions.js";
import { record, state, update } from "./state.js";

const ALWAYS_SHOWN = ["logit", "order0", "order1", "order2"];
/** The question of which token was typed, until it is answered. @type {Call | null} */
let spelling = null;

export function listenToMethods() {
  field("compare").onchange = () => {
    const compared = [...new Set([...state.compared, state.method])];
    update({ compares: field("compare").checked, compared });
  };
  field("more-methods").onchange = () => choose(field("more-methods").value);
  byId("following").onsubmit = (event) => {
    event.preventDefault();
    followTyped(field("follow").value);
  };
}

/** Following the same token again, or none, stops. @param {number} id */
export function follow(id) {
  spelling = null;
  fill(byId("follow-error"));
  field("follow").value = "";
  update({ followed: id === state.followed ? -1 : id });
}

/** @param {string} text */
function followTyped(text) {
  if (!text) return follow(-1);
  spelling = callOf("token", { prompt: typedPrompt(), text });
  update({});
}

/** A typed token is spelt once, so that it stays the same token while the text changes. */
export function spellTyped() {
  if (!spelling) return;
  /** @type {Answer<{id: number, shown: string, firstOf: string | null}>} */
  const { value, error } = need(spelling);
  if (!value && !error) return;
  spelling = null;
  const warnings = value?.firstOf
    ? [`“${value.firstOf.trim()}” is several tokens. Its first is ${value.shown}.`]
    : [];
  fill(byId("follow-error"), ...remarks({ error, lasts: true, warnings }));
  if (value) record({ followed: value.id });
}

/** @param {About} about */
export function drawMethods({ methods }) {
  const pressed = state.compares ? state.compared : [state.method];
  const shown = methods.filter(({ name }) => ALWAYS_SHOWN.includes(name) || pressed.includes(name));
  fill(
    byId("methods"),
    ...segments(
      shown.map(({ name, title }) => [name, title]),
      pressed,
      choose,
    ),
  );
  const more = methods.filter((each) => !shown.includes(each));
  const list = byId("more-methods");
  // An open list closes if it is drawn again.
  if (list.dataset.shown !== `${pressed}`) {
    fill(list, new Option("More…", ""), ...more.map(({ name, title }) => new Option(title, name)));
  }
  list.dataset.shown = `${pressed}`;
  field("compare").checked = state.compares;
}

/** @param {Tracked | undefined} followed */
export function drawFollowed(followed) {
  if (!followed) return fill(byId("followed"));
  const other = state.measure === "rank" ? "probability" : "rank";
  fill(
    byId("followed"),
    followed.probs && button(`Show ${other}`, () => update({ measure: other })),
    button(`${followed.name} ×`, () => follow(-1), "Stop following"),
  );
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
