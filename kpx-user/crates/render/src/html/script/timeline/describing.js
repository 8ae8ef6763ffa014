// What lies at a point of the timeline, in words.

/**
 * @import { Call, Message, Run, Wait } from "./events.js"
 * @import { TimelineView } from "./view.js"
 */
import { bytesText, countText, lengthText, percentText, ranksText, timeText } from "../wording.js";
import { nearest, overlapping } from "./events.js";
import { AXIS_HEIGHT, LABEL_WIDTH } from "./view.js";

/** In pixels. Most calls are thinner than one. */
const REACH = 4;

/** With the digits that place an event of this length. @type {(time: number, length: number) => string} */
export function momentText(time, length) {
  return timeText(time, time, Math.min(time / 100, length / 10));
}

/** @type {(run: Run, wait: Wait) => string} */
function waitText(run, wait) {
  return `${run.texts[wait.kind]}: ${lengthText(wait.to - wait.from)} for rank ${wait.late}`;
}

/** @type {(run: Run, call: Call, messages: Message[]) => string[]} */
function transferLines(run, call, messages) {
  const { collective } = run.sites[call.site];
  const peer = (/** @type {string} */ word, /** @type {number} */ rank) => (rank < 0 ? "" : `${word} rank ${rank}`);
  /** @type {(matched: Message[], verb: string, peerOf: (it: Message) => number, own: string[]) => string} */
  const side = (matched, verb, peerOf, own) => {
    if (matched.length === 0) return own.filter(Boolean).join(" ");
    const size = matched.every((it) => it.bytes >= 0) ? bytesText(matched.reduce((sum, it) => sum + it.bytes, 0)) : "data";
    const number = matched.length > 1 ? `, in ${countText(matched.length)} messages` : "";
    return `${size} ${verb} ${ranksText(matched.map((it) => run.rows[peerOf(it)].rank))}${number}`;
  };
  const came = call.status || collective ? `${bytesText(call.received)} received` : `up to ${bytesText(call.received)}`;
  const sent = messages.filter((it) => it.row === call.row && it.from >= call.from);
  const received = messages.filter((it) => it.receiver === call.row && it.to <= call.to);
  return [
    collective ? peer("the root is", Math.max(call.destination, call.source)) : "",
    side(sent, "sent to", (it) => it.receiver, [
      call.sent > 0 ? `${bytesText(call.sent)} sent` : "",
      collective ? "" : peer("to", call.destination),
    ]),
    side(received, "received from", (it) => it.row, [call.received > 0 ? came : "", collective ? "" : peer("from", call.source)]),
  ].filter(Boolean);
}

/** @type {(run: Run, call: Call, messages: Message[]) => string[]} */
export function callLines(run, call, messages) {
  const [row, site, length] = [run.rows[call.row], run.sites[call.site], call.to - call.from];
  const waits = overlapping(row.waits, call).filter((it) => it.to > call.from && it.from < call.to);
  return [
    `${site.call} on ${row.label}`,
    `starts at ${momentText(call.from, length)}, takes ${lengthText(length)}`,
    `called from ${site.caller}`,
    ...transferLines(run, call, messages),
    ...waits.slice(0, 3).map((it) => waitText(run, it)),
  ];
}

/** @type {(run: Run, message: Message) => string[]} */
function messageLines(run, message) {
  const [length, wait] = [message.to - message.from, run.waitEndedBy(message)];
  return [
    `Message from ${run.rows[message.row].label} to ${run.rows[message.receiver].label}`,
    `${message.bytes < 0 ? "size unknown" : bytesText(message.bytes)}, tag ${message.tag}`,
    `sent at ${momentText(message.from, length)}, received ${lengthText(length)} later`,
    wait ? `it ended a wait of ${run.rows[wait.row].label} (${waitText(run, wait)})` : "no rank was seen to wait for it",
  ];
}

/** @type {(view: TimelineView, x: number, y: number) => Message | undefined} */
function messageAt(view, x, y) {
  let [best, least] = [/** @type {Message | undefined} */ (undefined), REACH];
  for (const message of view.drawnMessages) {
    const [x0, y0, x1, y1] = view.line(message);
    const [dx, dy] = [x1 - x0, y1 - y0];
    const along = Math.max(0, Math.min(1, ((x - x0) * dx + (y - y0) * dy) / (dx * dx + dy * dy || 1)));
    const distance = Math.hypot(x0 + along * dx - x, y0 + along * dy - y);
    if (distance <= least) [best, least] = [message, distance];
  }
  return best;
}

/** What a row does at a time, apart from its calls. @type {(run: Run, number: number, time: number, call?: Call) => string[]} */
function stateLines(run, number, time, call) {
  const row = run.rows[number];
  const absence = nearest(row.preempted, time) ?? nearest(row.blocked, time);
  const isInCall = call && call.from <= time && time <= call.to;
  const stretch = (absence && !absence.summed) || isInCall ? undefined : nearest(run.stretches(row), time);
  return [
    run.hasDetailAt(time) ? "" : `${percentText(run.busyAt(row, time))} of the time around here is in MPI`,
    stretch ? `${call ? "beside it, " : ""}sampled in ${run.stacks.shortName[stretch.node]}` : "",
    absence ? `${run.texts[absence.reason]} for ${lengthText(absence.to - absence.from)}` : "",
    nearest(run.path, time)?.row === number ? "on the critical path" : "",
    nearest(run.unseen, time) ? "some calls went unseen here" : "",
  ].filter(Boolean);
}

/**
 * Moves the view's cursor to a point, and says what is there.
 * @type {(view: TimelineView, x: number, y: number) => string[]}
 */
export function pointAt(view, x, y) {
  const { run } = view;
  const row = view.shown[view.placeAt(y)];
  view.cursor = null;
  if (row === undefined || y < AXIS_HEIGHT) return [];
  if (x < LABEL_WIDTH) return [`${run.rows[row].label}: click or drag to select ranks`];
  const [time, pixel] = [view.time(x), view.time(x + 1) - view.time(x)];
  const [lane, hasMore] = view.lanes();
  const isOnCalls = !hasMore || y - view.y(row) <= lane;
  const message = messageAt(view, x, y);
  const call = message && !isOnCalls ? undefined : nearest(run.rows[row].calls, time, isOnCalls ? REACH * pixel : 0);
  const messages = call ? run.messagesOf(call) : [];
  view.cursor = { row, call, messages: message ? [message] : messages };
  if (message) return [...(call ? [...callLines(run, call, messages), ""] : []), ...messageLines(run, message)];
  const first = call ? callLines(run, call, messages) : [`${run.rows[row].label} at ${timeText(time, view.to, pixel)}`];
  return [...first, ...stateLines(run, row, time, call)];
}
