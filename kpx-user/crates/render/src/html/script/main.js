// Brings the page to life.

import { readPayload } from "./dom.js";
import { FlameGraph } from "./flame.js";
import { revealTarget, startNavigation } from "./navigation.js";
import { makeSortable } from "./sorting.js";
import { Stacks } from "./stacks.js";
import { followControls } from "./timeline/controls.js";
import { drawTimeline } from "./timeline/drawing.js";
import { Run } from "./timeline/events.js";
import { offerExamples } from "./timeline/examples.js";
import { followSelection } from "./timeline/filtering.js";
import { followPointer } from "./timeline/pointer.js";
import { PageSelection } from "./timeline/selection.js";
import { TimelineView } from "./timeline/view.js";

const NO_STACKS = { parent: [0], name: [0], kind: [""], total: [0], change: [], names: [["all", "all"]] };

/** @type {(element: Element, onCpu: FlameGraph | undefined) => Promise<void>} */
async function startTimeline(element, onCpu) {
  const run = new Run(await readPayload(element), onCpu?.stacks ?? new Stacks(NO_STACKS));
  const selection = new PageSelection(run);
  const view = new TimelineView(run, selection);
  view.addEventListener("draw", () => drawTimeline(view));
  followPointer(view);
  followControls(view);
  followSelection(selection, onCpu);
  offerExamples(view);
}

/** A finding without an instance on the timeline leads to its function's frames. @param {FlameGraph[]} graphs */
function offerFrames(graphs) {
  for (const link of document.querySelectorAll("a")) {
    if (!link.dataset.clue || !link.hidden) continue;
    const clue = JSON.parse(link.dataset.clue);
    const graph = (clue.symptom === "blocking" ? [...graphs].reverse() : graphs).find((it) => it.has(clue.function));
    if (!graph) continue;
    link.hidden = false;
    link.setAttribute("href", `#${graph.element.id}`);
    link.addEventListener("click", () => requestAnimationFrame(() => graph.pointOut(clue.function)));
  }
}

startNavigation();
for (const table of document.querySelectorAll("table")) {
  if (table.classList.contains("sortable")) makeSortable(table);
}
/** @type {Map<string, FlameGraph>} */
const flameGraphs = new Map();
for (const element of document.querySelectorAll("div.flame-graph")) {
  flameGraphs.set(element.id, new FlameGraph(/** @type {HTMLElement} */ (element), new Stacks(await readPayload(element))));
}
// The pointer need not be on a graph for Escape to undo its zoom.
addEventListener("keydown", (event) => {
  const isOnScreen = (/** @type {DOMRect} */ box) => box.bottom > 0 && box.top < innerHeight;
  if (event.key !== "Escape" || event.defaultPrevented) return;
  [...flameGraphs.values()].find((it) => it.top !== 0 && isOnScreen(it.area.getBoundingClientRect()))?.goBack();
});
const timelineSection = document.getElementById("timeline");
if (timelineSection) await startTimeline(timelineSection, flameGraphs.get("on-cpu"));
offerFrames([...flameGraphs.values()]);
requestAnimationFrame(revealTarget);
