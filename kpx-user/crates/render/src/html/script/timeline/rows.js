// Draws one row: its calls, and under them the sampled function and the time off the CPU.

/**
 * @import { Row, Span } from "./events.js"
 * @import { Pen } from "./pen.js"
 */
import { overlapping } from "./events.js";
import { LABEL_WIDTH } from "./view.js";

const LOWEST_LANE_WITH_WORDS = 11;

/** From green to violet, which leaves the warm colours to MPI. @param {string} name */
function functionColour(name) {
  const hash = [...name].reduce((sum, it) => (Math.imul(sum, 31) + it.charCodeAt(0)) >>> 0, 7);
  return `hsl(${130 + (hash % 9) * 20} 60% 52%)`;
}

/** @type {(pen: Pen, row: Row, y: number, height: number) => void} */
function drawCalls(pen, row, y, height) {
  const { view } = pen;
  const inCalls = pen.coverage(row.calls);
  for (let x = 0; x < view.width; x++) {
    const time = view.time(LABEL_WIDTH + x + 0.5);
    if (!view.run.hasDetailAt(time)) inCalls[x] = view.run.busyAt(row, time);
  }
  pen.fill("compute", LABEL_WIDTH, y, view.width, height, 0.2);
  pen.shares("mpi", inCalls, y, height);
  if (row.waits.length) pen.shares("wait", pen.coverage(row.waits), y, height);
  const calls = height >= LOWEST_LANE_WITH_WORDS ? overlapping(row.calls, view) : [];
  for (const call of calls.length < view.width / 4 ? calls : []) {
    const [left, right] = view.edges(call);
    // A call under a pixel would be next to invisible.
    if (right - left < 1.5) pen.fill("mpi", left, y, 1.5, height);
    else if (call.from > view.from) pen.fill("card", left, y, 0.5, height);
  }
  for (const call of calls) {
    const [left, right] = view.edges(call);
    pen.write(view.run.sites[call.site].call, "#fff", left, right, y + height / 2);
  }
}

/** @type {(pen: Pen, row: Row, y: number, height: number) => void} */
function drawFunctions(pen, row, y, height) {
  const { view } = pen;
  const { stacks } = view.run;
  const stretches = overlapping(view.run.stretches(row), view);
  let drawnTo = 0;
  for (const stretch of stretches) {
    const [left, right] = view.edges(stretch).map(Math.round);
    if (right <= Math.max(left, drawnTo)) continue;
    const kind = stacks.kind[stretch.node];
    pen.fill(
      kind === "mpi" ? kind : functionColour(stacks.wholeName[stretch.node]),
      left,
      y,
      (drawnTo = right) - left,
      height,
      0.5,
    );
  }
  // A sample's stretch may reach into what is known better.
  /** @type {Span[][]} */
  const known = [row.calls, ...[row.preempted, row.blocked].map((all) => overlapping(all, view).filter((it) => !it.summed))];
  for (const spans of known)
    pen.shares(
      "card",
      pen.coverage(spans).map((it) => Number(it > 0.99)),
      y,
      height,
    );
  for (const stretch of height >= LOWEST_LANE_WITH_WORDS - 1 ? stretches : []) {
    let [left, right] = view.edges(stretch);
    if (right - left < 20) continue;
    const breaks = known
      .flatMap((it) => overlapping(it, stretch))
      .map((it) => view.edges(it))
      .filter(([from, to]) => to - from >= 2);
    const pieces = [...breaks.sort((a, b) => a[0] - b[0]), [right, right]];
    for (const [from, to] of pieces) {
      pen.write(`~${stacks.shortName[stretch.node]}`, "ink", left, from, y + height / 2);
      left = Math.max(left, to);
    }
  }
}

/** @type {(pen: Pen, row: Row, y: number, height: number) => void} */
function drawAbsences(pen, row, y, height) {
  for (const [colour, absences] of Object.entries({ sleep: row.blocked, preempted: row.preempted })) {
    if (absences.length === 0) continue;
    const [exact, summed] = [0, 1].map((kind) => overlapping(absences, pen.view).filter((it) => it.summed === kind));
    pen.shares(colour, pen.coverage(exact), y, height);
    if (summed.length)
      pen.shares(
        colour,
        pen.coverage(summed).map((it) => it / 3),
        y,
        height,
      );
    for (const absence of height >= LOWEST_LANE_WITH_WORDS ? exact : []) {
      const [left, right] = pen.view.edges(absence);
      pen.write(pen.view.run.texts[absence.reason], colour === "sleep" ? "ink" : "card", left, right, y + height / 2);
    }
  }
}

/** @type {(pen: Pen, number: number) => void} */
export function drawRow(pen, number) {
  const { view } = pen;
  const [row, y] = [view.run.rows[number], view.y(number)];
  const [calls, functions, absences] = view.lanes();
  drawCalls(pen, row, y, calls);
  if (functions) drawFunctions(pen, row, y + calls, functions);
  drawAbsences(pen, row, functions ? y + calls + functions : y, absences || calls);
  const isAside = view.example ? !view.example.roles.has(number) : !view.selection.has(row);
  if (isAside) pen.fill("card", LABEL_WIDTH, y, view.width, view.rowHeight, 0.7);
}
