/** A text's tokens in a strip, of which one is chosen. */

import { fill, make, reveal, shadedBySign, stepOf } from "./dom.js";
import { largestOf, within } from "./numbers.js";

/**
 * @param {HTMLElement} strip
 * @param {string[]} shown
 * @param {number} position
 * @param {Maybe[]} shades for each position, a signed value
 * @param {(position: number) => void} choose
 */
export function drawStrip(strip, shown, position, shades, choose) {
  const largest = largestOf(shades);
  const chips = shown.map((text, at) => {
    const chip = make(
      "span",
      {
        role: "option",
        title: `position ${at}${shades[at] == null ? "" : `: ${shades[at].toFixed(3)}`}`,
        tabIndex: at === position ? 0 : -1,
        onclick: () => choose(at),
        "aria-selected": at === position,
        "data-key": "token",
      },
      text,
    );
    return shadedBySign(chip, shades[at] ?? 0, largest);
  });
  Object.assign(strip, { role: "listbox", ariaLabel: "Tokens", ariaOrientation: "horizontal" });
  strip.onkeydown = (event) => {
    if (!stepOf(event)) return;
    event.preventDefault();
    choose(within(position + stepOf(event), shown.length));
  };
  fill(strip, ...chips);
  if (strip.dataset.position !== `${position}`) reveal(strip, chips[position]);
  strip.dataset.position = `${position}`;
  return chips;
}
