// The events that `timeline.rs` packs. Times are nanoseconds from the window's start.

/**
 * @import { Stacks } from "../stacks.js"
 * @typedef {{from: number, to: number}} Span
 * @typedef {Span & {row: number, site: number, destination: number, source: number, sent: number, received: number, status: number}} Call
 *   Its peers are ranks. They and the sizes are negative if unknown. `status` is 1 if `received` is what came.
 * @typedef {Span & {row: number, kind: number, late: number}} Wait `late` is a rank.
 * @typedef {Span & {row: number, reason: number, preempted: number, summed: number}} Absence
 *   If it is `summed`, its length is right, but its pieces lay anywhere up to the next call.
 * @typedef {Span & {row: number, node: number, weight: number}} Sample `weight` is in microseconds.
 * @typedef {Span & {row: number, receiver: number, bytes: number, tag: number}} Message `row` is the sender's.
 * @typedef {Span & {row: number}} PathPiece
 * @typedef {Span & {node: number}} Stretch Successive samples in one function.
 * @typedef {{call: string, caller: string, function: string | null, collective: boolean}} Site
 * @typedef {Record<string, number[]>} Columns
 * @typedef {{label: string, rank: number, busy: number[]}} PackedRow
 * @typedef {PackedRow & {calls: Call[], waits: Wait[], preempted: Absence[], blocked: Absence[], samples: Sample[], stretches?: Stretch[]}} Row
 * @typedef {{length: number, detail: number[], rows: PackedRow[], sites: Site[], texts: string[], events: Record<string, Columns>}} PackedRun
 */

/**
 * @param {Columns} columns
 * @returns {any[]}
 */
function unpack({ gap, length, ...others }) {
  const [names, columns] = [Object.keys(others), Object.values(others)];
  let from = 0;
  return gap.map((step, at) => {
    from += step;
    /** @type {Record<string, number>} */
    const event = { from, to: from + length[at] };
    for (let field = 0; field < names.length; field++) event[names[field]] = columns[field][at];
    return event;
  });
}

/**
 * The place of the first span that ends at a time or later. The spans are in order, and do not overlap.
 * @param {Span[]} spans
 * @param {number} time
 */
export function firstAfter(spans, time) {
  let [low, high] = [0, spans.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (spans[middle].to < time) low = middle + 1;
    else high = middle;
  }
  return low;
}

/**
 * @template {Span} T
 * @param {T[]} spans
 * @param {Span} span
 */
export function overlapping(spans, { from, to }) {
  const start = firstAfter(spans, from);
  let end = start;
  while (end < spans.length && spans[end].from <= to) end++;
  return spans.slice(start, end);
}

/**
 * The span at a time, or else the nearest within reach.
 * @template {Span} T
 * @param {T[]} spans
 * @param {number} time
 * @returns {T | undefined}
 */
export function nearest(spans, time, reach = 0) {
  const next = firstAfter(spans, time);
  const distance = (/** @type {T | undefined} */ it) => (it ? Math.max(0, it.from - time, time - it.to) : Infinity);
  const best = distance(spans[next - 1]) < distance(spans[next]) ? spans[next - 1] : spans[next];
  return distance(best) <= reach ? best : undefined;
}

export class Run {
  /**
   * @param {PackedRun} data
   * @param {Stacks} stacks
   */
  constructor(data, stacks) {
    this.stacks = stacks;
    this.length = data.length;
    /** The span that has single calls. */
    this.detail = { from: data.detail[0], to: data.detail[1] };
    this.sites = data.sites;
    this.texts = data.texts;
    /** @type {Row[]} */
    this.rows = data.rows.map((row) => ({ ...row, calls: [], waits: [], preempted: [], blocked: [], samples: [] }));
    for (const it of unpack(data.events.calls)) this.rows[it.row].calls.push(it);
    for (const it of unpack(data.events.waits)) this.rows[it.row].waits.push(it);
    for (const it of unpack(data.events.absences)) this.rows[it.row][it.preempted ? "preempted" : "blocked"].push(it);
    for (const it of unpack(data.events.samples)) this.rows[it.row].samples.push(it);
    /** @type {Message[]} */
    this.messages = unpack(data.events.messages);
    /** @type {PathPiece[]} */
    this.path = unpack(data.events.path).sort((a, b) => a.from - b.from);
    /** @type {Span[]} */
    this.unseen = unpack(data.events.unseen);
  }

  /** @param {number} time */
  hasDetailAt(time) {
    return this.detail.from <= time && time <= this.detail.to;
  }

  /** The share of MPI around a time. @type {(row: Row, time: number) => number} */
  busyAt(row, time) {
    return row.busy[Math.max(0, Math.min(row.busy.length - 1, Math.floor((time / this.length) * row.busy.length)))] / 100;
  }

  /** A sample stands for the time around it. Those inside a call that is drawn add nothing to it. @param {Row} row */
  stretches(row) {
    if (row.stretches) return row.stretches;
    const { owner, wholeName } = this.stacks;
    /** @type {Stretch[]} */
    const stretches = (row.stretches = []);
    for (const { from: time, node, weight } of row.samples) {
      if (nearest(row.calls, time)) continue;
      const next = { from: time - 500 * weight, to: time + 500 * weight, node: owner[node] };
      const last = stretches.at(-1);
      if (last && next.from - last.to < 1100 * weight) {
        if (wholeName[last.node] === wholeName[next.node]) {
          last.to = Math.max(last.to, next.to);
          continue;
        }
        next.from = last.to = Math.min(time, Math.max(last.from, (last.to + next.from) / 2));
      }
      stretches.push(next);
    }
    return stretches;
  }

  /** The messages that a call sends or completes. @param {Call} call */
  messagesOf(call) {
    const isIn = (/** @type {number} */ time) => call.from <= time && time <= call.to;
    return this.messages.filter(
      (it) => (it.row === call.row && isIn(it.from)) || (it.receiver === call.row && isIn(it.to) && it.to > call.from),
    );
  }

  /** The wait that a message ended: its receiver's for the sender, or its sender's for the receiver. @param {Message} message */
  waitEndedBy(message) {
    const [sender, receiver] = [this.rows[message.row], this.rows[message.receiver]];
    /** @type {(row: Row, time: number, late: Row) => Wait | undefined} */
    const waitIn = (row, time, late) => {
      const call = nearest(row.calls, time, 1);
      return call && overlapping(row.waits, call).find((it) => it.late === late.rank && it.to > call.from && it.from < call.to);
    };
    const ofReceiver = waitIn(receiver, message.to - 1, sender);
    // Of a call's several messages, the one that ends the wait is sent as it ends.
    return ofReceiver && message.from >= ofReceiver.from ? ofReceiver : waitIn(sender, message.from + 1, receiver);
  }
}
