// Draws the timeline: the rows, what lies across them, and the margins.

/** @import { TimelineView } from "./view.js" */
import { find } from "../dom.js";
import { countText, spanText, timeText } from "../wording.js";
import { overlapping } from "./events.js";
import { Pen } from "./pen.js";
import { drawRow } from "./rows.js";
import { AXIS_HEIGHT, LABEL_WIDTH } from "./view.js";

/** More lines than this hide all else, so they wait for a closer look. */
const MOST_MESSAGES = 400;
const MANY_MESSAGES = 80;
const MOST_PATH_PIECES = 400;
const TICK_DISTANCE = 110;

/** @param {Pen} pen */
function drawUnseen(pen) {
  const { view, context } = pen;
  const spans = overlapping(view.run.unseen, view);
  if (spans.length === 0) return;
  context.save();
  context.beginPath();
  // Samples go on meanwhile, so a tall row is hatched only in its calls' lane.
  const [lane, hasMore] = view.lanes();
  const bands = hasMore
    ? view.shown.map((row) => [view.y(row), lane]).filter(([y]) => y > -lane && y < view.height)
    : [[0, view.height]];
  const shares = pen.coverage(spans);
  for (let from = 0, to = 1; from < shares.length; from = to++) {
    while (to < shares.length && shares[to] > 0.5 === shares[from] > 0.5) to++;
    for (const [y, height] of shares[from] > 0.5 ? bands : []) context.rect(LABEL_WIDTH + from, y, to - from, height);
  }
  context.clip();
  pen.fill("card", 0, 0, LABEL_WIDTH + view.width, view.height, 0.7);
  context.beginPath();
  for (let x = -view.height; x < LABEL_WIDTH + view.width; x += 7) {
    context.moveTo(x, view.height);
    context.lineTo(x + view.height, 0);
  }
  context.strokeStyle = pen.colours.sleep;
  context.lineWidth = 1;
  context.stroke();
  context.restore();
}

/** @param {Pen} pen @returns {string} What is too dense to draw. */
function drawPath(pen) {
  const { view } = pen;
  const pieces = find("#show-path", HTMLInputElement).checked ? overlapping(view.run.path, view) : [];
  if (pieces.length > MOST_PATH_PIECES) return "the critical path";
  pieces.forEach((piece, index) => {
    const [left, right] = view.edges(piece);
    const [y, before] = [view.y(piece.row), pieces[index - 1]];
    pen.fill("path", left, y, right - left, Math.min(3, view.rowHeight));
    if (before?.to === piece.from) pen.fill("path", left, y, 1, view.y(before.row) - y);
  });
  return "";
}

/** @param {Pen} pen @returns {string} What is too dense to draw. */
function drawMessages(pen) {
  const { view } = pen;
  const all = find("#show-messages", HTMLInputElement).checked ? view.run.messages : [];
  const inView = all.filter(
    (it) => it.to >= view.from && it.from <= view.to && view.places.has(it.row) && view.places.has(it.receiver),
  );
  view.drawnMessages = inView.length > MOST_MESSAGES ? [] : inView;
  for (const message of view.drawnMessages)
    pen.arrow(view.example ? "faint" : "ink", view.line(message), inView.length > MANY_MESSAGES ? 0.3 : 1);
  view.drawnMessages = [...new Set([...view.drawnMessages, ...(view.example?.messages ?? [])])];
  for (const message of [...(view.example?.messages ?? []), ...(view.cursor?.messages ?? [])])
    pen.arrow("link", view.line(message), 2.5);
  return inView.length > MOST_MESSAGES ? `the ${countText(inView.length)} messages` : "";
}

/** @param {Pen} pen */
function drawMarks(pen) {
  const { view } = pen;
  const { example, cursor } = view;
  const lanes = view.lanes();
  for (const [row, role] of example?.roles ?? []) {
    const [left, right] = view.edges(example?.span ?? view);
    if (right > left)
      pen.outline(role === "waits" ? "wait" : "link", left, view.y(row), right - left, lanes[0] + lanes[1] + lanes[2]);
  }
  if (cursor?.call) {
    const [left, right] = view.edges(cursor.call);
    if (right >= left) pen.outline("ink", left, view.y(cursor.row), Math.max(2, right - left), lanes[0]);
  }
}

/** @type {(pen: Pen, rows: number[]) => void} */
function drawLabels(pen, rows) {
  const { view } = pen;
  pen.fill("card", 0, 0, LABEL_WIDTH, view.height);
  const every = Math.ceil(14 / view.rowHeight);
  const stride = every > 2 ? Math.ceil(every / 10) * 10 : every;
  for (const number of rows) {
    const [row, y, role] = [view.run.rows[number], view.y(number), view.example?.roles.get(number)];
    if (view.selection.ranks.has(row.rank)) pen.fill("link", 0, y, LABEL_WIDTH - 2, view.rowHeight, 0.18);
    if (view.cursor?.row === number) pen.fill("link", LABEL_WIDTH - 5, y, 3, view.rowHeight);
    if ((view.places.get(number) ?? 0) % stride === 0)
      pen.write(row.label, role ? "ink" : "faint", 0, Infinity, y + Math.max(7, view.lanes()[0] / 2));
    if (role) pen.write(role, role === "waits" ? "wait" : "link", 0, Infinity, y + Math.max(7, view.lanes()[0] / 2) + 13);
  }
}

/** @param {Pen} pen */
function drawAxis(pen) {
  const { view } = pen;
  const end = LABEL_WIDTH + view.width;
  pen.fill("card", 0, 0, end, AXIS_HEIGHT);
  const [left, right] = view.selection.span ? view.edges(view.selection.span) : [0, 0];
  if (right > left) pen.fill("link", left, 0, right - left, AXIS_HEIGHT - 2, 0.18);
  const least = ((view.to - view.from) * TICK_DISTANCE) / view.width;
  const decade = 10 ** Math.floor(Math.log10(least));
  const step = decade * ([1, 2, 5].find((it) => it * decade >= least) ?? 10);
  for (let tick = Math.ceil(view.from / step); tick * step < view.to; tick++) {
    pen.fill("faint", view.x(tick * step), 4, 1, AXIS_HEIGHT - 6);
    pen.write(timeText(tick * step, view.to, step), "faint", view.x(tick * step), end, AXIS_HEIGHT / 2);
  }
}

/** @param {TimelineView} view */
export function drawTimeline(view) {
  const pen = new Pen(view);
  const rows = view.shown.slice(view.placeAt(AXIS_HEIGHT), view.placeAt(view.height) + 1);
  for (const row of rows) drawRow(pen, row);
  drawUnseen(pen);
  const hidden = [drawPath(pen), drawMessages(pen)].filter(Boolean);
  drawMarks(pen);
  drawLabels(pen, rows);
  drawAxis(pen);
  if (view.dragged) {
    const { left, top, right, bottom } = view.dragged;
    pen.fill("ink", left, top, right - left, bottom - top, 0.25);
  }
  const range = find("#range", HTMLElement);
  const some =
    view.shown.length < view.run.rows.length ? `, ${view.shown.length} of ${countText(view.run.rows.length)} rows` : "";
  range.textContent = `${spanText(view)}${some}.${hidden.length ? ` Zoom in to see ${hidden.join(" and ")}.` : ""}`;
  Object.assign(range.dataset, { from: view.from, to: view.to, messages: view.drawnMessages.length });
}
