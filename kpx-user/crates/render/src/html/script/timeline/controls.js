// The timeline's keys, buttons and fields.

/** @import { TimelineView } from "./view.js" */
import { find, onKeys } from "../dom.js";
import { showTip } from "../tip.js";
import { parseRanks, rangesText } from "../wording.js";
import { callLines } from "./describing.js";
import { firstAfter } from "./events.js";
import { LABEL_WIDTH } from "./view.js";

/** Puts the cursor on a row, at the call that a function of its calls picks. @type {(view: TimelineView, place: number, pick: (row: number) => number) => void} */
function moveKeyboardCursor(view, place, pick) {
  const row = view.shown[Math.max(0, Math.min(view.shown.length - 1, place))];
  const { calls, label } = view.run.rows[row];
  const call = calls.at(Math.max(0, Math.min(calls.length - 1, pick(row))));
  const messages = call ? view.run.messagesOf(call) : [];
  view.cursor = { row, call, messages };
  if (call && (call.to < view.from || call.from > view.to)) view.pan(call.from - (view.from + view.to) / 2);
  view.scrollTo(row);
  view.redraw();
  const { left, top } = view.canvas.getBoundingClientRect();
  showTip(
    call ? callLines(view.run, call, messages) : [label],
    left + (call ? view.edges(call)[0] : LABEL_WIDTH),
    top + view.y(row) + view.lanes()[0],
  );
}

/** @param {TimelineView} view */
function timelineActions(view) {
  const { selection, run } = view;
  const place = () => view.places.get(view.cursor?.row ?? -1);
  const atCursor = (/** @type {number} */ row) => {
    const call = view.cursor?.call;
    return firstAfter(run.rows[row].calls, call ? (call.from + call.to) / 2 : view.from);
  };
  const toRow = (/** @type {number} */ step) => moveKeyboardCursor(view, (place() ?? -step) + step, atCursor);
  const toCall = (/** @type {number} */ step) => {
    const call = view.cursor?.call;
    moveKeyboardCursor(view, place() ?? 0, (row) =>
      call?.row === row ? run.rows[row].calls.indexOf(call) + step : atCursor(row),
    );
  };
  const zoom = (/** @type {number} */ factor) => {
    const call = view.cursor?.call;
    view.zoom(factor, call && call.from > view.from && call.from < view.to ? call.from : undefined);
  };
  return {
    "+": () => zoom(3),
    "=": () => zoom(3),
    "-": () => zoom(1 / 3),
    ArrowLeft: () => view.pan((view.from - view.to) / 4),
    ArrowRight: () => view.pan((view.to - view.from) / 4),
    ArrowUp: () => toRow(-1),
    ArrowDown: () => toRow(1),
    n: () => toCall(1),
    p: () => toCall(-1),
    Enter: () => {
      const call = view.cursor?.call;
      if (call) view.show({ from: 2 * call.from - call.to, to: 2 * call.to - call.from });
      if (call) toCall(0);
    },
    " ": () => view.cursor && selection.toggle(run.rows[view.cursor.row].rank),
    s: () => selection.set({ from: view.from, to: view.to }, selection.ranks),
    Home: () => view.reset(),
    Escape: () => view.reset(),
  };
}

/** @param {TimelineView} view */
export function followControls(view) {
  const { selection } = view;
  const actions = timelineActions(view);
  onKeys(view.canvas, actions);
  view.canvas.addEventListener("blur", () => showTip([]));
  const buttons = {
    "#zoom-in": actions["+"],
    "#zoom-out": actions["-"],
    "#zoom-all": actions.Home,
    "#select-view": actions.s,
    "#taller": () => view.switchRowHeight(),
  };
  for (const [id, action] of Object.entries(buttons)) find(id, HTMLElement).addEventListener("click", action);
  const ranks = find("#select-ranks", HTMLInputElement);
  ranks.addEventListener("change", () => {
    view.mark(null);
    selection.set(selection.span, parseRanks(ranks.value, selection.allRanks));
  });
  const redraw = () => view.redraw();
  selection.addEventListener("change", () => {
    ranks.value = rangesText(selection.ranks);
    redraw();
  });
  find("#timeline", HTMLElement).addEventListener("change", redraw);
  view.box.addEventListener("scroll", redraw);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redraw);
  addEventListener("resize", redraw);
}
