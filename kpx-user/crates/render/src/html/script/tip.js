// The one tip, which screen readers read out too.

import { find } from "./dom.js";

const TIP_MARGIN = 8;

const tip = find("#tip", HTMLElement);

/**
 * Beside a point of the window, on whichever side has room. Without lines it is hidden.
 * @param {string[]} lines
 */
export function showTip(lines, x = 0, y = 0) {
  tip.hidden = lines.length === 0;
  if (tip.hidden) return;
  tip.textContent = lines.join("\n");
  tip.style.translate = "";
  const { clientWidth, clientHeight } = document.documentElement;
  /** @type {(at: number, size: number, room: number) => number} */
  const place = (at, size, room) =>
    Math.max(TIP_MARGIN, at + 16 + size + TIP_MARGIN > room ? Math.min(at, room) - 12 - size : at + 16);
  tip.style.translate = `${place(x, tip.offsetWidth, clientWidth)}px ${place(y, tip.offsetHeight, clientHeight)}px`;
}

addEventListener("wheel", () => showTip([]), { passive: true });
