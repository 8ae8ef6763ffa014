// The tables' figures for a selection, from the timeline's events.

/**
 * @import { Row, Run, Site, Span } from "./events.js"
 * @typedef {{run: Run, rows: Row[], span: Span}} Part
 * @typedef {"count" | "time" | "bytes"} Unit
 * @typedef {{names: string[], figures: [string, Unit][], rows: {names: string[], figures: number[]}[]}} Sums
 *   It has the headers of both kinds of column. Its first time or size is the one to sort by.
 */
import { nearest, overlapping } from "./events.js";

/**
 * @param {string[]} names
 * @param {[string, Unit][]} figures
 * @param {(add: (names: string[], figures: number[]) => void) => void} fill Rows with the same names add up.
 * @returns {Sums}
 */
function sums(names, figures, fill) {
  /** @type {Map<string, Sums["rows"][0]>} */
  const rows = new Map();
  fill((names, figures) => {
    const key = names.join("\n");
    const row = rows.get(key);
    if (row) figures.forEach((it, at) => (row.figures[at] += it));
    else rows.set(key, { names, figures });
  });
  return { names, figures, rows: [...rows.values()] };
}

/** @type {(event: Span, span: Span) => number} */
function timeWithin(event, span) {
  return Math.min(event.to, span.to) - Math.max(event.from, span.from);
}

/** @param {Part} part */
export function sumsByRow({ rows, span }) {
  const time = (/** @type {Span[]} */ events) => overlapping(events, span).reduce((sum, it) => sum + timeWithin(it, span), 0);
  return sums(
    ["thread"],
    [
      ["calls", "count"],
      ["in MPI", "time"],
      ["of that, waiting", "time"],
      ["preempted", "time"],
      ["blocked", "time"],
    ],
    (add) => {
      for (const row of rows)
        add([row.label], [overlapping(row.calls, span).length, ...[row.calls, row.waits, row.preempted, row.blocked].map(time)]);
    },
  );
}

/** @type {(part: Part, bySite: boolean) => Sums} */
export function sumsByCall({ run, rows, span }, bySite) {
  return sums(
    bySite ? ["call", "from"] : ["call"],
    [
      ["count", "count"],
      ["time", "time"],
      ["sent", "bytes"],
    ],
    (add) => {
      for (const call of rows.flatMap((it) => overlapping(it.calls, span))) {
        const site = run.sites[call.site];
        add(bySite ? [site.call, site.caller] : [site.call], [1, timeWithin(call, span), Math.max(0, call.sent)]);
      }
    },
  );
}

/** @param {Part} part */
export function sumsByWait({ run, rows, span }) {
  return sums(["call", "from", "kind", "for"], [["waiting", "time"]], (add) => {
    for (const wait of rows.flatMap((it) => overlapping(it.waits, span))) {
      const site = run.sites[nearest(run.rows[wait.row].calls, (wait.from + wait.to) / 2)?.site ?? -1];
      add([site?.call ?? "?", site?.caller ?? "?", run.texts[wait.kind], `rank ${wait.late}`], [timeWithin(wait, span)]);
    }
  });
}

/** @param {Part} part */
export function sumsByPair({ run, rows, span }) {
  const chosen = new Set(rows);
  return sums(
    ["from", "to"],
    [
      ["matched messages", "count"],
      ["size", "bytes"],
    ],
    (add) => {
      for (const message of run.messages) {
        const ends = [run.rows[message.row], run.rows[message.receiver]];
        if (message.from < span.from || message.from > span.to || !ends.some((it) => chosen.has(it))) continue;
        add(
          ends.map((it) => `rank ${it.rank}`),
          [1, Math.max(0, message.bytes)],
        );
      }
    },
  );
}

/** The nodes that a site's calls were sampled in over the whole run. @type {(run: Run, site: Site) => number[]} */
function nodesOfSite({ stacks }, site) {
  const named = [...stacks.kind.keys()].filter((node) => stacks.kind[node] === "mpi" && stacks.wholeName[node] === site.call);
  const called = named.filter((node) => stacks.path(node).some((it) => stacks.wholeName[it] === site.function));
  return called.length ? called : named;
}

/**
 * The CPU time that ends in each node of the stacks. Samples inside single calls have no time of their own, so
 * those calls' lengths are shared out among their sites' stacks.
 * @param {Part} part
 */
export function sampledTimes({ run, rows, span }) {
  const own = run.stacks.parent.map(() => 0);
  const bySite = run.sites.map(() => 0);
  for (const row of rows) {
    for (const sample of overlapping(row.samples, span))
      own[sample.node] += nearest(row.calls, sample.from) ? 0 : 1000 * sample.weight;
    for (const call of overlapping(row.calls, span)) {
      const inside = { from: Math.max(call.from, span.from), to: Math.min(call.to, span.to) };
      bySite[call.site] += overlapping(row.preempted, inside).reduce(
        (left, it) => left - timeWithin(it, inside),
        inside.to - inside.from,
      );
    }
  }
  bySite.forEach((time, site) => {
    const nodes = time > 0 ? nodesOfSite(run, run.sites[site]) : [];
    const all = nodes.reduce((sum, it) => sum + run.stacks.total[it], 0);
    for (const node of nodes) own[node] += (time * run.stacks.total[node]) / all;
  });
  return own;
}

/** @param {Part} part */
export function sumsByFunction(part) {
  const { stacks } = part.run;
  return sums(
    ["function"],
    [
      ["own", "time"],
      ["total", "time"],
    ],
    (add) => {
      sampledTimes(part).forEach((time, node) => {
        if (time === 0) return;
        add([stacks.shortName[stacks.owner[node]]], [time, 0]);
        for (const name of new Set(
          stacks
            .path(stacks.owner[node])
            .slice(1)
            .map((it) => stacks.shortName[it]),
        ))
          add([name], [0, time]);
      });
    },
  );
}
