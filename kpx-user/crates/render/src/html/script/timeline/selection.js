// The span and the ranks to which the reader has narrowed the page.

/** @import { Row, Run, Span } from "./events.js" */
import { recall, recallSpan, remember, rememberSpan } from "../address.js";
import { parseRanks, rangesText, ranksText, spanText } from "../wording.js";

/** It fires `change`. */
export class PageSelection extends EventTarget {
  /** @param {Run} run */
  constructor(run) {
    super();
    this.run = run;
    this.allRanks = run.rows.map((it) => it.rank);
    /** @type {Span | null} */
    this.span = recallSpan("span");
    /** Empty for all. */
    this.ranks = parseRanks(recall("ranks"), this.allRanks);
  }

  /** @type {(span: Span | null, ranks: Set<number>) => void} */
  set(span, ranks) {
    this.span = span && (span.from > 0 || span.to < this.run.length) ? span : null;
    this.ranks = ranks;
    rememberSpan("span", this.span);
    remember("ranks", rangesText(ranks).replaceAll(", ", "_"));
    this.dispatchEvent(new Event("change"));
  }

  /** @param {number} rank */
  toggle(rank) {
    const ranks = new Set(this.ranks);
    if (!ranks.delete(rank)) ranks.add(rank);
    this.set(this.span, ranks);
  }

  clear() {
    this.set(null, new Set());
  }

  isEmpty() {
    return !this.span && this.ranks.size === 0;
  }

  /** @param {Row} row */
  has(row) {
    return this.ranks.size === 0 || this.ranks.has(row.rank);
  }

  text() {
    return `${this.span ? spanText(this.span) : "the whole run"}, ${this.ranks.size ? ranksText(this.ranks) : "all ranks"}`;
  }
}
