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

/**
 * A part of an SVG.
 * @param {string} tag
 * @param {Record<string, string | number>} attributes
 * @param {Child[]} children
 */
export function shape(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, String(value));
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
 * Replaces what an element holds. A child that it has already keeps its focus and its scrolling.
 * @param {HTMLElement} parent
 * @param {Child[]} children
 */
export function fill(parent, ...children) {
  const active = document.activeElement;
  const hadFocus = parent.contains(active);
  const wanted = new Set(present(children));
  for (const old of [...parent.childNodes]) if (!wanted.has(old)) old.remove();
  let next = parent.firstChild;
  for (const child of wanted) {
    if (child === next) next = next.nextSibling;
    else parent.insertBefore(child, next);
  }
  if (hadFocus && (active === parent || active !== document.activeElement))
    refocus(parent, active?.getAttribute(active === parent ? "data-awaits" : "data-key"));
}

/**
 * The focus goes to the new child with the same `data-key`. Until there is one it waits on the
 * nearest element that can be seen, so that Tab goes on from there.
 * @param {HTMLElement} parent
 * @param {string | null | undefined} key
 */
export function refocus(parent, key) {
  const usable = ':not([tabindex="-1"], :disabled)';
  const twin = key && parent.querySelector(`[data-key="${CSS.escape(key)}"]${usable}`);
  if (twin instanceof HTMLElement) return twin.focus({ preventScroll: true });
  let holder = parent;
  while (!holder.getClientRects().length && holder.parentElement) holder = holder.parentElement;
  holder.tabIndex = -1;
  holder.dataset.awaits = key ?? "";
  holder.focus({ preventScroll: true });
}

/**
 * Scrolls one box so that an element shows. `scrollIntoView` would move a notebook around us too.
 * @param {HTMLElement} box
 * @param {Element | null | undefined} element
 */
export function reveal(box, element) {
  if (!element) return;
  const [outer, inner] = [box.getBoundingClientRect(), element.getBoundingClientRect()];
  const style = getComputedStyle(box);
  /** @param {string} side */
  const padding = (side) =>
    Number.parseFloat(style.getPropertyValue(`scroll-padding-${side}`)) || 0;
  /** @param {number} before @param {number} after */
  const shift = (before, after) => (before < 0 ? before : Math.min(before, Math.max(0, after)));
  box.scrollBy(
    shift(inner.left - outer.left - padding("left"), inner.right - outer.left - box.clientWidth),
    shift(
      inner.top - outer.top - padding("top"),
      inner.bottom - outer.top - box.clientHeight + padding("bottom"),
    ),
  );
}

/**
 * Makes many items one stop of Tab, among which the arrow keys move.
 * @param {HTMLElement | SVGElement} group
 * @param {string} selector
 */
export function rove(group, selector) {
  const items = () => /** @type {HTMLElement[]} */ ([...group.querySelectorAll(selector)]);
  group.addEventListener("focusin", ({ target }) => {
    if (!items().some((item) => item === target)) return;
    for (const item of items()) item.tabIndex = item === target ? 0 : -1;
  });
  group.addEventListener("keydown", (event) => {
    const step = stepOf(/** @type {KeyboardEvent} */ (event));
    const all = items();
    if (!step || !all.length) return;
    event.preventDefault();
    const at = all.indexOf(/** @type {HTMLElement} */ (event.target));
    all.at(at < 0 && step < 0 ? -1 : (at + step) % all.length)?.focus();
  });
}

/**
 * 1 for an arrow key that goes on, -1 for one that goes back, and else 0.
 * @param {KeyboardEvent} event
 */
export function stepOf({ key, altKey, metaKey }) {
  if (altKey || metaKey) return 0; // the browser's Back and Forward
  return { ArrowRight: 1, ArrowDown: 1, ArrowLeft: -1, ArrowUp: -1 }[key] ?? 0;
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
 * Segments of which one is pressed, as a group.
 * @param {string} label
 * @param {[value: string, text: string][]} choices
 * @param {string} pressed
 * @param {(value: string) => void} choose
 */
export function switcher(label, choices, pressed, choose) {
  const group = { className: "segments", "aria-label": label };
  return make("fieldset", group, ...segments(choices, [pressed], choose));
}

/**
 * @param {string} label
 * @param {[value: string, text: string][]} choices
 * @param {string} chosen
 * @param {(value: string) => void} choose
 */
export function dropdown(label, choices, chosen, choose) {
  const options = choices.map(([value, text]) => new Option(text, value, value === chosen));
  const list = make("select", { "aria-label": label, "data-key": label }, ...options);
  list.value = chosen;
  list.onchange = () => choose(list.value);
  return list;
}

/**
 * @param {string} label
 * @param {boolean} isChecked
 * @param {(isChecked: boolean) => void} choose
 */
export function checkbox(label, isChecked, choose, key = label) {
  const box = make("input", { type: "checkbox", defaultChecked: isChecked, "data-key": key });
  box.onchange = () => choose(box.checked);
  return make("label", {}, box, " ", label);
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

/** @param {Child[]} children */
export function quiet(...children) {
  return make("p", { className: "quiet" }, ...children);
}

/** @param {Child[]} children */
export function notice(...children) {
  return make("p", { className: "notice" }, ...children);
}

/** @param {string} text @param {string} [aside] */
export function heading(text, aside) {
  return make("h3", {}, text, aside && make("small", {}, aside));
}

/** @param {Child[]} children */
function present(children) {
  return children.flatMap((child) =>
    child ? (typeof child === "string" ? new Text(child) : child) : [],
  );
}
