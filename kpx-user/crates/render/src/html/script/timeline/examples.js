// "Show me": a typical instance of a finding on the timeline.

/**
 * @import { Row, Run, Span, Wait } from "./events.js"
 * @import { Example, TimelineView } from "./view.js"
 * @typedef {{symptom: string, ranks: number[], function: string, caller: string}} Clue What a finding says of its instances.
 */
import { recall } from "../address.js";
import { lengthText, ranksText } from "../wording.js";
import { momentText } from "./describing.js";
import { nearest, overlapping } from "./events.js";
import { MOST_TALL_ROWS } from "./view.js";

/**
 * Half of the time is in shorter ones, and half in longer ones.
 * @template {Span} T
 * @param {T[]} spans
 * @returns {T | undefined}
 */
function typical(spans) {
  const sorted = [...spans].sort((a, b) => a.to - a.from - (b.to - b.from));
  let left = sorted.reduce((sum, it) => sum + it.to - it.from, 0) / 2;
  return sorted.find((it) => (left -= it.to - it.from) <= 0);
}

/** For each node of the stacks. @type {(run: Run, clue: Clue) => boolean[]} */
function insideFunction({ stacks }, clue) {
  return stacks.within((node) => stacks.wholeName[node] === clue.function);
}

/** @param {Span} span */
function whenText({ from, to }) {
  return `At ${momentText(from, to - from)}`;
}

/** What a row mostly did in a span. @type {(run: Run, row: Row, span: Span) => string} */
function mainActivity(run, row, span) {
  /** @type {Map<string, number>} */
  const times = new Map();
  /** @type {(words: string, it: Span) => void} */
  const add = (words, it) =>
    void times.set(words, (times.get(words) ?? 0) + Math.min(it.to, span.to) - Math.max(it.from, span.from));
  for (const it of overlapping(run.stretches(row), span)) add(`sampled in ${run.stacks.shortName[it.node]}`, it);
  for (const it of [...overlapping(row.preempted, span), ...overlapping(row.blocked, span)].filter((it) => !it.summed))
    add(run.texts[it.reason], it);
  for (const it of overlapping(row.calls, span)) add(`in ${run.sites[it.site].call}`, it);
  const [words, time] = [...times].sort((a, b) => b[1] - a[1])[0] ?? ["", 0];
  return time > (span.to - span.from) / 3 ? `, which is mostly ${words}` : "";
}

/** @type {(run: Run, rows: Row[], clue: Clue) => Example | undefined} */
function waitExample(run, _rows, clue) {
  const all = run.rows.flatMap((it) => it.waits);
  const named = new Set(clue.ranks);
  const ofRanks = all.filter((it) => named.has(it.late));
  const isInside = insideFunction(run, clue);
  const rowOf = new Map(run.rows.map((it) => /** @type {[number, Row]} */ ([it.rank, it])).reverse());
  const isForFunction = (/** @type {Wait} */ it) =>
    overlapping(rowOf.get(it.late)?.samples ?? [], it).some((one) => isInside[one.node]);
  const wait = typical(ofRanks.filter(isForFunction)) ?? typical(ofRanks) ?? typical(all);
  if (!wait) return;
  const late = run.rows.findIndex((it) => it.rank === wait.late);
  const others = all.filter((it) => it.late === wait.late && it.from < wait.to && it.to > wait.from);
  const waiting = [...new Set([wait.row, ...others.map((it) => it.row)])];
  const marked = waiting.slice(0, MOST_TALL_ROWS / 2);
  const roles = new Map(marked.map((row) => [row, "waits"]));
  if (late >= 0) roles.set(late, "is late");
  const isBetween = (/** @type {number} */ a, /** @type {number} */ b) => a === late && marked.includes(b);
  const near = run.messages.filter(
    (it) =>
      (isBetween(it.row, it.receiver) || isBetween(it.receiver, it.row)) &&
      it.to >= wait.from &&
      it.from <= wait.to + (wait.to - wait.from),
  );
  const messages = near.filter((it) => others.some((one) => one === run.waitEndedBy(it)));
  const call = nearest(run.rows[wait.row].calls, wait.from + 1);
  const who = ranksText(waiting.map((it) => run.rows[it].rank));
  const howLong = `${waiting.length > 1 ? "wait about" : "waits"} ${lengthText(wait.to - wait.from)}`;
  const where = call ? ` in ${run.sites[call.site].call}` : "";
  const why = late >= 0 ? mainActivity(run, run.rows[late], wait) : "";
  return { span: wait, roles, messages, text: `${whenText(wait)}, ${who} ${howLong}${where} for rank ${wait.late}${why}.` };
}

/** @type {(run: Run, span: (Span & {row: number}) | undefined, words: string) => Example | undefined} */
function oneRowExample(run, span, words) {
  return (
    span && {
      span,
      roles: new Map([[span.row, "here"]]),
      messages: [],
      text: `${whenText(span)}, ${run.rows[span.row].label} ${words}.`,
    }
  );
}

/** @type {(run: Run, rows: Row[], clue: Clue) => Example | undefined} */
function callExample(run, rows, clue) {
  const all = rows.flatMap((it) => it.calls);
  const call = typical(all.filter((it) => run.sites[it.site].caller === clue.caller)) ?? typical(all);
  if (!call) return;
  const example = oneRowExample(
    run,
    call,
    `spends ${lengthText(call.to - call.from)} in ${run.sites[call.site].call}, called from ${run.sites[call.site].caller}`,
  );
  return example && { ...example, messages: run.messagesOf(call) };
}

/** @param {"preempted" | "blocked"} kind @returns {(run: Run, rows: Row[]) => Example | undefined} */
function absenceExample(kind) {
  return (run, rows) => {
    const absence = typical(rows.flatMap((it) => it[kind]).filter((it) => !it.summed));
    return absence && oneRowExample(run, absence, `is ${run.texts[absence.reason]} for ${lengthText(absence.to - absence.from)}`);
  };
}

/** @type {(run: Run, rows: Row[], clue: Clue) => Example | undefined} */
function codeExample(run, rows, clue) {
  const isInside = insideFunction(run, clue);
  const stretches = rows.flatMap((row) =>
    run
      .stretches(row)
      .filter((it) => isInside[it.node])
      .map((it) => ({ ...it, row: run.rows.indexOf(row) })),
  );
  const stretch = typical(stretches);
  return (
    stretch &&
    oneRowExample(
      run,
      stretch,
      `is sampled in ${run.stacks.shortName[stretch.node]} for ~${lengthText(stretch.to - stretch.from)}`,
    )
  );
}

/** By `Symptom`. @type {Record<string, (run: Run, rows: Row[], clue: Clue) => Example | undefined>} */
const EXAMPLES = {
  wait: waitExample,
  call: callExample,
  preemption: absenceExample("preempted"),
  blocking: absenceExample("blocked"),
  code: codeExample,
};

/** Offers an example for each finding that has one. @param {TimelineView} view */
export function offerExamples(view) {
  const { run } = view;
  document.querySelectorAll(".finding").forEach((finding, place) => {
    const link = finding.querySelector("a.show-me");
    if (!(link instanceof HTMLAnchorElement)) return;
    /** @type {Clue} */
    const clue = JSON.parse(link.dataset.clue ?? "");
    const named = new Set(clue.ranks);
    const rows = run.rows.filter((it) => named.size === 0 || named.has(it.rank));
    const found = EXAMPLES[clue.symptom](run, rows, clue) ?? codeExample(run, rows, clue);
    if (!found) return;
    const [number, { from, to }] = [String(place + 1), found.span];
    const example = { ...found, text: `A typical instance of finding ${number}. ${found.text}` };
    link.hidden = false;
    link.setAttribute("href", "#timeline");
    link.addEventListener("click", () => {
      view.mark(example, number);
      view.show({ from: from - (to - from), to: to + (to - from) });
      requestAnimationFrame(() => view.canvas.focus({ preventScroll: true }));
    });
    if (recall("example") === number) view.mark(example, number);
  });
}
