/** What every saved view shares: its data, and its frame if it stands in a notebook. */

import { byId, field, fill } from "../parts/dom.js";

export function savedData() {
  return JSON.parse(byId("data").textContent ?? "");
}

/**
 * Returns the function that changes the view, and draws it again.
 * @template {object} View
 * @param {View} view
 * @param {() => void} draw
 */
export function changing(view, draw) {
  addEventListener("resize", draw); // a notebook's frame gets its size late
  return (/** @type {Partial<View>} */ changes) => {
    Object.assign(view, changes);
    draw();
  };
}

/** @param {{text: string, about: string}} shown */
export function drawHeading({ text, about }) {
  fill(byId("text"), text);
  fill(byId("about"), about);
}

/**
 * @param {{text: string}[]} prompts
 * @param {(index: number) => void} choose
 */
export function offerPrompts(prompts, choose) {
  const choice = field("prompts");
  choice.append(
    ...prompts.map(({ text }, i) => new Option(`${i + 1}. ${text.slice(0, 60)}`, `${i}`)),
  );
  choice.hidden = prompts.length === 1;
  choice.onchange = () => choose(Number(choice.value));
}

/** Once the view is drawn: a notebook that asks is told its height, and then shows it. */
export function answerNotebook() {
  addEventListener("message", ({ source, data, ports: [port] }) => {
    if (source !== parent || !port) return;
    document.documentElement.style.colorScheme = data?.isDark ? "dark" : "light";
    document.body.classList.add("framed");
    const tell = () => port.postMessage(document.body.offsetHeight);
    tell();
    new ResizeObserver(tell).observe(document.body);
  });
}
