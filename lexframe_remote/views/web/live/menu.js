/** Lists of actions that fold away. Unlike in a select, an arrow key sets none of them off. */

import { button, byId, fill, make, rove } from "../parts/dom.js";

/** @param {string} id of a `details` element */
export function listenToMenu(id) {
  const menu = /** @type {HTMLDetailsElement} */ (byId(id));
  menu.append(make("div", { className: "items" }));
  menu.addEventListener("keydown", (event) => {
    if (event.key.startsWith("Arrow")) menu.open = true;
    if (event.key !== "Escape" || !menu.open) return;
    event.stopPropagation();
    close(menu);
  });
  rove(menu, ".items button");
  for (const kind of ["pointerdown", "focusin"]) {
    addEventListener(kind, ({ target }) => {
      if (!(target instanceof Node && menu.contains(target))) menu.open = false;
    });
  }
}

/**
 * @param {string} id
 * @param {[text: string, act: () => void][]} actions
 */
export function fillMenu(id, actions) {
  const menu = /** @type {HTMLDetailsElement} */ (byId(id));
  const items = actions.map(([text, act]) =>
    button(text, () => {
      close(menu);
      act();
    }),
  );
  fill(/** @type {HTMLElement} */ (menu.lastElementChild), ...items);
}

/** @param {HTMLDetailsElement} menu */
function close(menu) {
  menu.querySelector("summary")?.focus();
  menu.open = false;
}
