/** Following tokens, and the search of the vocabulary that finds them. Nothing is guessed. */

import { MOST_FOLLOWED } from "../parts/columns.js";
import { followedChips, withFollowed } from "../parts/details.js";
import { button, byId, field, fill, make, notice, quiet, rove } from "../parts/dom.js";
import { need, redraw } from "./answers.js";
import { remarks, tell } from "./notices.js";
import { callOf } from "./questions.js";
import { adjust, record, state, update } from "./state.js";
import { hasPrompt, typedPrompt } from "./texts.js";

const box = field("follow");
/** What Enter was pressed on. It holds while the box has that text. */
let entered = "";
/** A token that was typed, and its twin with a space. @type {{id: number, twin: Named} | null} */
let offer = null;

export function listenToFollowing() {
  box.oninput = () => {
    entered = "";
    redraw();
  };
  byId("following").onsubmit = (event) => {
    event.preventDefault();
    entered = box.value;
    update({});
  };
  rove(byId("matches"), "button");
}

/** The tokens that are followed in this model. @param {About} about @returns {Look} */
export function lookOf({ model }) {
  const { mapped, measure, colour } = state;
  const isOwn = [model, ""].includes(state.followedIn);
  return { followed: isOwn ? state.followed : [], mapped, measure, colour };
}

/** Following a token again stops. @param {About} about @param {number} id */
export function follow(about, id) {
  if (id >= 0) change(about, withFollowed(lookOf(about), id), update);
}

export function stopFollowing() {
  box.value = "";
  (state.followed.length ? update : adjust)({ followed: [], mapped: -1, followedIn: "" });
}

/** It comes before any reading, since it may add to what those follow. @param {About} about */
export function drawSearch(about) {
  const prompt = hasPrompt() ? typedPrompt() : undefined;
  /** @type {Answer<Search>} */
  const answer = box.value ? need(callOf("search", { text: box.value, prompt })) : {};
  const found = answer.value;
  if (found?.exact && entered === box.value) {
    offer = found.spaced && { id: found.exact.id, twin: found.spaced };
    add(about, found.exact.id, record);
  }
  const lines = !box.value ? offered(about) : found ? choices(about, found) : remarks(answer);
  if (lines.length || !box.value) fill(byId("matches"), ...lines);
}

/** @param {Scene} scene @param {Grid | undefined} grid that has their names */
export function drawFollowed({ about, look }, grid) {
  if (!grid && look.followed.length) return;
  const chips = grid ? followedChips(grid, look, (changes) => change(about, changes, update)) : [];
  fill(byId("followed"), ...chips);
}

/**
 * @param {About} about
 * @param {Search} found
 */
function choices(about, { exact, spaced, pieces, matches }) {
  /** @param {Named} token */
  const choice = ({ id, name }) => button(name, () => add(about, id, update), `Follow ${name}`);
  const first = [exact, spaced].flatMap((each) => each ?? []);
  const listed = [...first, ...matches.filter(({ id }) => first.every((each) => each.id !== id))];
  const isRefused = entered === box.value;
  const cause = `No token is spelt “${box.value}”.`;
  return [
    pieces.length > 1 &&
      make(
        "div",
        { className: isRefused ? "row notice" : "row" },
        make(
          "span",
          {},
          `${isRefused ? cause : ""} After this text it is ${pieces.length} tokens:`,
        ),
        ...pieces.map(choice),
      ),
    isRefused && pieces.length < 2 && notice(cause, listed.length > 0 && " Choose one of these."),
    listed.length > 0 && make("div", { className: "row" }, quiet("Tokens:"), ...listed.map(choice)),
    !listed.length && !pieces.length && !isRefused && quiet("No token holds that."),
  ];
}

/** @param {About} about */
function offered(about) {
  const look = lookOf(about);
  if (state.followed.length && !look.followed.length)
    return [
      notice(`The tokens that were followed are those of ${state.followedIn}. Choose them again.`),
    ];
  if (!offer || offer.id !== look.mapped || look.followed.includes(offer.twin.id)) return [];
  const { id, twin } = offer;
  const followed = look.followed.map((each) => (each === id ? twin.id : each));
  const instead = button(`Follow ${twin.name} instead`, () =>
    change(about, { followed, mapped: twin.id }, update),
  );
  return [
    notice("That is the token as typed. A word in running text has a space before it. ", instead),
  ];
}

/**
 * @param {About} about
 * @param {number} id
 * @param {typeof update} apply
 */
function add(about, id, apply) {
  box.value = entered = "";
  if (byId("matches").contains(document.activeElement)) box.focus();
  const followed = [...new Set([...lookOf(about).followed, id])];
  change(about, { followed, mapped: id }, apply);
}

/**
 * @param {About} about
 * @param {Partial<Look>} changes
 * @param {typeof update} apply
 */
function change(about, changes, apply) {
  const { followed } = { ...lookOf(about), ...changes };
  if (followed.length <= MOST_FOLLOWED)
    return apply({ ...changes, followed, followedIn: followed.length ? about.model : "" });
  apply({});
  tell(`${MOST_FOLLOWED} tokens at most are followed. Stop following one of them first.`);
}
