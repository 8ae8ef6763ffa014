// Narrows the flame graph and the tables to the selection.

/**
 * @import { FlameGraph } from "../flame.js"
 * @import { PageSelection } from "./selection.js"
 * @import { Part, Sums } from "./sums.js"
 */
import { find, make } from "../dom.js";
import { makeSortable } from "../sorting.js";
import { bytesText, countText, lengthText, spanText } from "../wording.js";
import { overlapping } from "./events.js";
import { sampledTimes, sumsByCall, sumsByFunction, sumsByPair, sumsByRow, sumsByWait } from "./sums.js";

const MOST_SELECTED_ROWS = 200;
const SPELLINGS = { count: countText, time: lengthText, bytes: bytesText };

/** By the id of the section whose tables they replace. @type {Record<string, (part: Part) => Sums>} */
const SELECTED_TABLES = {
  ranks: sumsByRow,
  waits: sumsByWait,
  traffic: sumsByPair,
  "call-totals": (part) => sumsByCall(part, false),
  calls: (part) => sumsByCall(part, true),
  profile: sumsByFunction,
};

/** @type {(sums: Sums, mark: string) => HTMLElement[]} */
function selectedTable({ names, figures, rows }, mark) {
  if (rows.length === 0) return [make("p", "", mark ? "None was seen in the selection." : "There is none in the selection.")];
  const order = figures.findIndex((it) => it[1] !== "count");
  const first = rows.sort((a, b) => b.figures[order] - a.figures[order]).slice(0, MOST_SELECTED_ROWS);
  const header = (/** @type {string} */ kind, /** @type {string} */ name) => make("th", kind, make("button", "", name));
  const cell = (/** @type {number} */ value, /** @type {number} */ at) => {
    const text = value ? mark + SPELLINGS[figures[at][1]](value) : mark === "≥" ? "?" : "-";
    const made = make("td", "", make("span", value ? (mark ? "estimate" : "") : "none", text));
    made.dataset.value = String(value);
    return made;
  };
  const table = make(
    "table",
    "sortable",
    make("thead", "", make("tr", "", ...names.map((it) => header("", it)), ...figures.map((it) => header("number", it[0])))),
    make(
      "tbody",
      "",
      ...first.map((row) => make("tr", "", ...row.names.map((it) => make("td", "", it)), ...row.figures.map(cell))),
    ),
  );
  makeSortable(table);
  const more = rows.length - first.length;
  return [make("div", "scroll", table), make("p", "hint", more ? `${countText(more)} smaller rows are left out.` : "")];
}

/** Why the selection's single events are not all there are, if they are not. @param {Part} part */
function missingEvents({ run, span }) {
  if (span.from < run.detail.from || span.to > run.detail.to) {
    return `The page has single events only from ${spanText(run.detail)}, so these are lower bounds; report's --from picks another part.`;
  }
  return overlapping(run.unseen, span).length ? "Some calls went unseen, so these are lower bounds." : "";
}

/**
 * @param {PageSelection} selection
 * @param {FlameGraph | undefined} flameGraph
 */
export function followSelection(selection, flameGraph) {
  const { run } = selection;
  const bar = find("#selection", HTMLElement);
  selection.addEventListener("change", () => {
    const part = { run, rows: run.rows.filter((it) => selection.has(it)), span: selection.span ?? { from: 0, to: run.length } };
    const isEmpty = (bar.hidden = selection.isEmpty());
    find("output", HTMLElement, bar).textContent = selection.text();
    document.documentElement.classList.toggle("has-selection", !isEmpty);
    // The sections above grow and shrink, which must not move the timeline under the pointer.
    const timeline = find("#timeline", HTMLElement);
    const top = timeline.getBoundingClientRect().top;
    flameGraph?.showTotals(isEmpty ? null : run.stacks.summed(sampledTimes(part)));
    for (const [id, sumsOf] of Object.entries(SELECTED_TABLES)) {
      const section = document.getElementById(id);
      section?.querySelector(".selected")?.remove();
      if (isEmpty) continue;
      const [mark, note] =
        id === "profile"
          ? ["~", "Estimated from the samples of the timeline's threads."]
          : [missingEvents(part) && "≥", missingEvents(part)];
      section?.append(
        make("div", "selected", make("p", "hint", `For ${selection.text()}. ${note}`), ...selectedTable(sumsOf(part), mark)),
      );
    }
    if (top < innerHeight) scrollBy(0, timeline.getBoundingClientRect().top - top);
  });
  find("button", HTMLElement, bar).addEventListener("click", () => selection.clear());
  // A finding is about the whole run.
  for (const link of document.querySelectorAll(".evidence a")) link.addEventListener("click", () => selection.clear());
  if (!selection.isEmpty()) selection.dispatchEvent(new Event("change"));
}
