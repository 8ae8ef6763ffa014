// The pointer on the timeline.

/** @import { TimelineView } from "./view.js" */
import { showTip } from "../tip.js";
import { pointAt } from "./describing.js";
import { AXIS_HEIGHT, LABEL_WIDTH } from "./view.js";

/** In pixels. A shorter drag is a click. */
const SHORTEST_DRAG = 4;

/** A drag over the labels selects ranks. One over the rows selects a span, and zooms to it. @param {TimelineView} view */
function endDrag(view) {
  if (!view.dragged) return;
  const { selection, run } = view;
  const { left, top, right, bottom } = view.dragged;
  view.dragged = null;
  if (left < LABEL_WIDTH) {
    const rows = view.shown.slice(view.placeAt(Math.max(top, AXIS_HEIGHT)), view.placeAt(bottom) + 1);
    const ranks = rows.map((it) => run.rows[it].rank);
    view.mark(null);
    if (ranks.length === 1) selection.toggle(ranks[0]);
    else if (ranks.length) selection.set(selection.span, new Set(ranks));
  } else if (right - left >= SHORTEST_DRAG) {
    view.show({ from: view.time(left), to: view.time(right) });
    selection.set({ from: view.from, to: view.to }, selection.ranks);
  }
  view.redraw();
}

/** @param {TimelineView} view */
export function followPointer(view) {
  const { canvas } = view;
  /** @type {{x: number, y: number, time: number, pans: boolean} | null} */
  let grip = null;
  const drag = (/** @type {PointerEvent} */ { offsetX, offsetY }) => {
    if (!grip) return;
    if (grip.pans) return view.pan(grip.time - view.time(offsetX));
    const x = Math.max(LABEL_WIDTH, Math.min(LABEL_WIDTH + view.width, offsetX));
    view.dragged =
      grip.x < LABEL_WIDTH
        ? { left: 0, right: LABEL_WIDTH, top: Math.min(grip.y, offsetY), bottom: Math.max(grip.y, offsetY) }
        : { left: Math.min(grip.x, x), right: Math.max(grip.x, x), top: 0, bottom: view.height };
    view.redraw();
  };
  /** @param {() => string[]} move Moves the cursor, which needs a new drawing only if it is at something else. */
  const moveCursor = (move, x = 0, y = 0) => {
    const before = view.cursor;
    showTip(move(), x, y);
    if (
      before?.row !== view.cursor?.row ||
      before?.call !== view.cursor?.call ||
      before?.messages[0] !== view.cursor?.messages[0]
    )
      view.redraw();
  };
  canvas.addEventListener("pointerdown", (event) => {
    if (event.button !== 0) return;
    canvas.setPointerCapture(event.pointerId);
    grip = { x: event.offsetX, y: event.offsetY, time: view.time(event.offsetX), pans: event.shiftKey };
    showTip([]);
    drag(event);
  });
  canvas.addEventListener("pointermove", (event) => {
    if (grip) drag(event);
    else moveCursor(() => pointAt(view, event.offsetX, event.offsetY), event.clientX, event.clientY);
  });
  canvas.addEventListener("pointerup", () => {
    grip = null;
    endDrag(view);
  });
  canvas.addEventListener("pointercancel", () => {
    grip = view.dragged = null;
    view.redraw();
  });
  canvas.addEventListener("pointerleave", () => moveCursor(() => pointAt(view, 0, 0)));
  canvas.addEventListener("dblclick", () => view.reset());
  canvas.addEventListener("wheel", (event) => {
    if (!event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    view.zoom(2 ** (-event.deltaY / 150), view.time(event.offsetX));
  });
}
