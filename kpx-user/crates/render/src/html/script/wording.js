// Times, sizes and lists of ranks in writing. Times are in nanoseconds.

/**
 * A time in the unit that suits `size`, with the digits that tell apart times `step` away.
 * @param {number} time
 */
export function timeText(time, size = time, step = time / 100) {
  const power = Math.min(3, Math.max(0, Math.floor(Math.log10(size || 1) / 3)));
  const decimals = Math.min(3 * power, Math.max(0, Math.ceil(3 * power - Math.log10(step || 1) - 1e-9)));
  return `${(time / 1000 ** power).toFixed(decimals)} ${["ns", "µs", "ms", "s"][power]}`;
}

/** To three digits. @param {number} time */
export function lengthText(time) {
  return time > 0 ? timeText(time, time, 10 ** Math.floor(Math.log10(time) - 2)) : "0 s";
}

/** @param {{from: number, to: number}} span */
export function spanText({ from, to }) {
  return [from, to].map((it) => timeText(it, to, (to - from) / 100)).join(" to ");
}

/** @param {number} count */
export function countText(count) {
  return count.toLocaleString("en");
}

/** @param {number} bytes */
export function bytesText(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(bytes || 1) / 10));
  const amount = bytes / 1024 ** power;
  return `${power && amount < 100 ? amount.toPrecision(3) : Math.round(amount)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** @param {number} share */
export function percentText(share) {
  return `${(100 * share).toFixed(share > 0 && share < 0.0995 ? 1 : 0)}%`;
}

/** `0-3, 8`. @param {Iterable<number>} ranks */
export function rangesText(ranks) {
  /** @type {number[][]} */
  const ranges = [];
  for (const rank of [...new Set(ranks)].sort((a, b) => a - b)) {
    const last = ranges.at(-1);
    if (last?.[1] === rank - 1) last[1] = rank;
    else ranges.push([rank, rank]);
  }
  return ranges.map(([from, to]) => (from === to ? from : `${from}-${to}`)).join(", ");
}

/** `rank 3`, or `ranks 0-3, 8`. @param {Iterable<number>} ranks */
export function ranksText(ranks) {
  const all = new Set(ranks);
  const ranges = rangesText(all);
  return ranges.length > 40 ? `${countText(all.size)} ranks` : `${all.size === 1 ? "rank" : "ranks"} ${ranges}`;
}

/**
 * Those of `known` that a text such as `0-3, 8` names.
 * @param {string} text
 * @param {number[]} known
 */
export function parseRanks(text, known) {
  const ranges = [...text.matchAll(/(\d+)(?:\s*[-–]\s*(\d+))?/g)].map((it) => [Number(it[1]), Number(it[2] ?? it[1])]);
  return new Set(known.filter((rank) => ranges.some(([from, to]) => from <= rank && rank <= to)));
}
