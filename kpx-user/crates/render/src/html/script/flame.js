// One flame graph, with its search and its zoom.

/** @import { Stacks } from "./stacks.js" */
import { recall, remember } from "./address.js";
import { find, make, onKeys } from "./dom.js";
import { showTip } from "./tip.js";
import { lengthText, percentText } from "./wording.js";

/** A frame with a smaller share of the width gets no box. */
const LEAST_FRAME = 0.001;
const MOST_FRAMES = 6000;

export class FlameGraph {
  /**
   * @param {HTMLElement} element
   * @param {Stacks} stacks
   */
  constructor(element, stacks) {
    this.element = element;
    this.stacks = stacks;
    this.totals = stacks.total;
    this.largestChange = stacks.change.reduce((most, it) => Math.max(most, Math.abs(it)), 1);
    this.area = find(".flame", HTMLElement, element);
    this.search = find("input", HTMLInputElement, element);
    this.search.value = recall(`${element.id}-search`);
    const top = Number(recall(element.id));
    /** The node that has the whole width. */
    this.top = top in stacks.parent ? top : 0;
    /** @type {number[]} The tops before it. */
    this.earlier = [];
    /** @type {Map<number, HTMLButtonElement>} In the order of their rows, and from the left. */
    this.boxes = new Map();
    /** The node that Tab leads to. */
    this.current = this.top;
    this.listen();
    this.draw();
  }

  listen() {
    const { area, stacks } = this;
    const nodeOf = (/** @type {Event} */ event) => [...this.boxes].find((it) => it[1] === event.target)?.[0];
    area.addEventListener("click", (event) => {
      const node = nodeOf(event);
      if (node === undefined || node === this.top) return;
      this.earlier.push(this.top);
      this.zoomTo(node, node);
    });
    area.addEventListener("pointermove", (event) => showTip(this.describe(nodeOf(event)), event.clientX, event.clientY));
    area.addEventListener("pointerleave", () => showTip([]));
    area.addEventListener("focusout", () => showTip([]));
    area.addEventListener("focusin", (event) => {
      const box = /** @type {HTMLElement} */ (event.target);
      const { left, bottom } = box.getBoundingClientRect();
      if (box.matches(":focus-visible")) showTip(this.describe(nodeOf(event)), left, bottom - 10);
    });
    const beside = (/** @type {number} */ step) => {
      const depth = this.boxes.get(this.current)?.style.getPropertyValue("--row");
      const row = [...this.boxes].filter((it) => it[1].style.getPropertyValue("--row") === depth).map((it) => it[0]);
      return row[row.indexOf(this.current) + step];
    };
    const widestChild = () =>
      stacks.children[this.current].reduce((a, b) => (this.totals[b] > this.totals[a] ? b : a), stacks.children[this.current][0]);
    onKeys(area, {
      ArrowUp: () => this.focus(stacks.parent[this.current]),
      ArrowDown: () => this.focus(widestChild()),
      ArrowLeft: () => this.focus(beside(-1)),
      ArrowRight: () => this.focus(beside(1)),
      "/": () => this.search.focus(),
    });
    onKeys(this.element, { Escape: () => this.goBack() });
    find(".back", HTMLElement, this.element).addEventListener("click", () => this.goBack());
    this.search.addEventListener("input", () => this.markMatches());
  }

  goBack() {
    if (this.top !== 0 && document.activeElement !== this.search) return this.zoomTo(this.earlier.pop() ?? 0, this.top);
    this.search.value = "";
    this.markMatches();
  }

  /** @type {(top: number, focused: number) => void} */
  zoomTo(top, focused) {
    this.top = top;
    remember(this.element.id, top ? String(top) : "");
    this.draw();
    this.focus(this.boxes.has(focused) ? focused : top);
  }

  /** @param {number} node */
  focus(node) {
    const box = this.boxes.get(node);
    if (!box) return;
    this.boxes.get(this.current)?.setAttribute("tabindex", "-1");
    this.current = node;
    box.tabIndex = 0;
    box.focus();
  }

  /** @param {number[] | null} totals Those of a selection, in the place of the whole run's. */
  showTotals(totals) {
    this.totals = totals ?? this.stacks.total;
    if (this.totals[this.top] === 0) this.top = 0;
    find(".total", HTMLElement, this.element).textContent = `~${lengthText(this.totals[0])}${totals ? " in the selection" : ""}`;
    this.draw();
  }

  draw() {
    const { stacks, totals } = this;
    const all = totals[this.top] || 1;
    const frames = stacks.path(this.top).map((node, row) => ({ node, row, start: 0, width: 1 }));
    // Breadth first, so that the limit costs only the deepest.
    for (let next = frames.length - 1; next < frames.length && frames.length < MOST_FRAMES; next++) {
      let { start } = frames[next];
      for (const node of stacks.children[frames[next].node]) {
        const width = totals[node] / all;
        if (width < LEAST_FRAME) continue;
        frames.push({ node, row: frames[next].row + 1, start, width });
        start += width;
      }
    }
    this.boxes = new Map(frames.map((it) => [it.node, this.box(it)]));
    if (!this.boxes.has(this.current)) this.current = this.top;
    this.boxes.get(this.current)?.setAttribute("tabindex", "0");
    this.area.style.setProperty("--rows", String(frames[frames.length - 1].row + 1));
    this.area.replaceChildren(...this.boxes.values());
    find(".zoomed", HTMLElement, this.element).hidden = this.top === 0;
    find(".zoomed output", HTMLElement, this.element).textContent =
      `Zoomed to ${stacks.shortName[this.top]}, ${this.share(totals[this.top])}.`;
    this.markMatches();
  }

  /** @param {{node: number, row: number, start: number, width: number}} frame */
  box({ node, row, start, width }) {
    const change = this.stacks.change[node];
    const kind = change === undefined ? this.stacks.kind[node] : change > 0 ? "poor" : "compute";
    const box = make("button", kind, this.stacks.shortName[node]);
    box.tabIndex = -1;
    box.classList.toggle("above", node < this.top);
    box.style.cssText = `--row:${row};left:${100 * start}%;width:${100 * width}%`;
    if (change !== undefined)
      box.style.setProperty("--strength", `${6 + 58 * Math.sqrt(Math.abs(change) / this.largestChange)}%`);
    return box;
  }

  /** @param {number} time */
  share(time) {
    return `~${lengthText(time)} (${percentText(time / (this.totals[0] || 1))} of all)`;
  }

  /** @param {number | undefined} node */
  describe(node) {
    if (node === undefined) return [];
    const change = this.stacks.change[node];
    const changed = change
      ? [`~${lengthText(Math.abs(change))} ${change > 0 ? "more" : "less"} in the last run than in the first`]
      : [];
    return [this.stacks.wholeName[node], this.share(this.totals[node]), ...changed];
  }

  /** Whether some frame is this function's. @param {string} name */
  has(name) {
    return this.stacks.wholeName.includes(name);
  }

  /** @param {string} name */
  pointOut(name) {
    this.search.value = name;
    this.zoomTo(0, this.stacks.wholeName.indexOf(name));
  }

  markMatches() {
    const { stacks } = this;
    const words = this.search.value.trim().toLowerCase();
    remember(`${this.element.id}-search`, this.search.value);
    const matches = (/** @type {number} */ node) =>
      words !== "" && node > 0 && stacks.wholeName[node].toLowerCase().includes(words);
    for (const [node, box] of this.boxes) box.classList.toggle("match", matches(node));
    this.area.classList.toggle("searched", words !== "");
    // A match below another must not count twice.
    const isWithin = stacks.within(matches);
    const time = this.totals.reduce((sum, it, node) => sum + (isWithin[node] && !isWithin[stacks.parent[node]] ? it : 0), 0);
    find(".matches", HTMLElement, this.element).textContent =
      words === "" ? "" : time ? `Matches take ${this.share(time)}.` : "No frame matches.";
  }
}
