/** Elements, made from text alone: nothing on the page is ever parsed as HTML. */

/** @typedef {Node | string | null | false | undefined} Child */

/**
 * A property that starts with "aria-" or "data-" is set as an attribute.
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Partial<HTMLElementTagNameMap[Tag]> & Record<`${"aria" | "data"}-${string}`, unknown>} properties
 * @param {Child[]} children
 */
export function make(tag, properties = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(properties)) {
    if (name.includes("-")) element.setAttribute(name, String(value));
    else Object.assign(element, { [name]: value });
  }
  element.append(...present(children));
  return element;
}

/** @param {string} id */
export function byId(id) {
  return /** @type {HTMLElement} */ (document.getElementById(id));
}

/** @param {string} id */
export function field(id) {
  return /** @type {HTMLInputElement} */ (byId(id));
}

/**
 * Replaces what an element holds. The focus goes to the new child with the same `data-key`.
 * @param {HTMLElement} parent
 * @param {Child[]} children
 */
export function fill(parent, ...children) {
  const active = document.activeElement;
  const key = parent.contains(active) && active?.getAttribute("data-key");
  parent.replaceChildren(...present(children));
  const twin = key && parent.querySelector(`[data-key="${CSS.escape(key)}"]:not([tabindex="-1"])`);
  if (twin instanceof HTMLElement) twin.focus({ preventScroll: true });
}

/**
 * @param {string} text
 * @param {() => void} onclick
 * @param {string} label says which one it is, where several have the same text
 */
export function button(text, onclick, label = text) {
  return make("button", { type: "button", onclick, "aria-label": label, "data-key": label }, text);
}

/**
 * Buttons of which some are pressed.
 * @param {[value: string, text: string][]} choices
 * @param {string[]} pressed
 * @param {(value: string) => void} choose
 */
export function segments(choices, pressed, choose) {
  return choices.map(([value, text]) => {
    const segment = button(text, () => choose(value));
    segment.ariaPressed = String(pressed.includes(value));
    return segment;
  });
}

/**
 * @template {HTMLElement} Shaded
 * @param {Shaded} element
 * @param {number} shade from 0 to 1
 * @param {Tone} tone
 */
export function shaded(element, shade, tone) {
  element.classList.add("shaded", tone);
  element.style.setProperty("--shade", shade.toFixed(3));
  return element;
}

/**
 * By its sign, and its size beside the largest.
 * @template {HTMLElement} Shaded
 * @param {Shaded} element
 * @param {number} value
 * @param {number} largest
 */
export function shadedBySign(element, value, largest) {
  return shaded(element, Math.abs(value) / (largest || 1), value < 0 ? "down" : "up");
}

/** @param {string} text */
export function quiet(text) {
  return make("p", { className: "quiet" }, text);
}

/** @param {Maybe | undefined} value */
export function decimal(value, digits = 3) {
  return value == null ? "-" : value.toFixed(digits);
}

/** @param {number} value */
export function signed(value, digits = 2) {
  return `${value < 0 ? "" : "+"}${value.toFixed(digits)}`;
}

/** @param {Child[]} children */
function present(children) {
  return /** @type {(Node | string)[]} */ (children.filter(Boolean));
}
