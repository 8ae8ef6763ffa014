// Which part of the run the timeline shows, and where on its canvas.

/**
 * @import { Call, Message, Run, Span } from "./events.js"
 * @import { PageSelection } from "./selection.js"
 * @typedef {{span: Span, roles: Map<number, string>, messages: Message[], text: string}} Example Its roles are by row.
 */
import { recall, recallSpan, remember, rememberSpan } from "../address.js";
import { find } from "../dom.js";

export const LABEL_WIDTH = 84;
export const AXIS_HEIGHT = 24;
const TALLEST_VIEW = 560;
const TALLEST_ROW = 72;
const TALL_ROW = 48;
/** From this height a row has a lane each for the calls, the function and the time off the CPU. */
const ROW_WITH_LANES = 31;
export const MOST_TALL_ROWS = Math.floor(TALLEST_VIEW / ROW_WITH_LANES);
const SHORTEST_SPAN = 200;

/** It fires `draw`, at most once a frame. */
export class TimelineView extends EventTarget {
  /**
   * @param {Run} run
   * @param {PageSelection} selection
   */
  constructor(run, selection) {
    super();
    this.run = run;
    this.selection = selection;
    this.box = find("#lanes", HTMLElement);
    this.canvas = find("#lanes canvas", HTMLCanvasElement);
    this.from = 0;
    this.to = run.length;
    this.wantsTallRows = recall("rows") === "tall";
    /** @type {number[]} The rows that are shown. */
    this.shown = [];
    /** @type {Map<number, number>} Their places among those. */
    this.places = new Map();
    this.rowHeight = this.width = this.height = 1;
    /** @type {{left: number, top: number, right: number, bottom: number} | null} */
    this.dragged = null;
    /** @type {Example | null} */
    this.example = null;
    /** @type {{row: number, call?: Call, messages: Message[]} | null} What the pointer or the keyboard is at. */
    this.cursor = null;
    /** @type {Message[]} */
    this.drawnMessages = [];
    this.isDue = false;
    this.show(recallSpan("zoom") ?? this);
    this.layOut();
  }

  /** @param {number} time */
  x(time) {
    return LABEL_WIDTH + ((time - this.from) / (this.to - this.from)) * this.width;
  }

  /** The same, within the canvas. @param {Span} span */
  edges({ from, to }) {
    return [this.x(Math.max(from, this.from)), this.x(Math.min(to, this.to))];
  }

  /** @param {number} x */
  time(x) {
    return this.from + ((x - LABEL_WIDTH) / this.width) * (this.to - this.from);
  }

  /** A row's top; NaN if it is not shown. @param {number} row */
  y(row) {
    return AXIS_HEIGHT + (this.places.get(row) ?? NaN) * this.rowHeight - this.box.scrollTop;
  }

  /** A place among the shown rows, or past them. @param {number} y */
  placeAt(y) {
    return Math.floor((y - AXIS_HEIGHT + this.box.scrollTop) / this.rowHeight);
  }

  /** The heights of a row's lanes. A thin row has only the first. */
  lanes() {
    const height = this.rowHeight;
    if (height < ROW_WITH_LANES) return [height - Number(height >= 6), 0, 0];
    return [0.38, 0.33, 0.17].map((it) => Math.round(it * height));
  }

  /** The ends of a message's line, which keep to the edges of the calls' lanes that face each other. @param {Message} message */
  line(message) {
    const lane = this.lanes()[0];
    const [leaves, arrives] = message.row < message.receiver ? [0.85, 0.15] : [0.15, 0.85];
    return [
      this.x(message.from),
      this.y(message.row) + leaves * lane,
      this.x(message.to),
      this.y(message.receiver) + arrives * lane,
    ];
  }

  /** @param {Span} span */
  show({ from, to }) {
    const length = Math.min(this.run.length, Math.max(SHORTEST_SPAN, Math.round(to - from)));
    this.from = Math.max(0, Math.min(this.run.length - length, Math.round(from)));
    this.to = this.from + length;
    rememberSpan("zoom", length < this.run.length ? this : null);
    this.redraw();
  }

  /** @param {number} factor */
  zoom(factor, centre = (this.from + this.to) / 2) {
    this.show({ from: centre - (centre - this.from) / factor, to: centre + (this.to - centre) / factor });
  }

  /** @param {number} time */
  pan(time) {
    this.show({ from: this.from + time, to: this.to + time });
  }

  /** @param {Example | null} example */
  mark(example, number = "") {
    this.example = example;
    remember("example", number);
    const caption = find("#example", HTMLElement);
    caption.hidden = !example;
    caption.textContent = example?.text ?? "";
    this.layOut();
    this.redraw();
  }

  reset() {
    this.selection.clear();
    this.mark(null);
    this.show({ from: 0, to: Infinity });
  }

  switchRowHeight() {
    this.wantsTallRows = !this.wantsTallRows;
    remember("rows", this.wantsTallRows ? "tall" : "");
    this.redraw();
  }

  /** @param {number} row */
  scrollTo(row) {
    const top = this.y(row) - AXIS_HEIGHT;
    this.box.scrollTop += Math.min(top, 0) + Math.max(0, top + this.rowHeight + AXIS_HEIGHT - this.height);
  }

  redraw() {
    if (this.isDue) return;
    this.isDue = true;
    requestAnimationFrame(() => {
      this.isDue = false;
      this.layOut();
      this.dispatchEvent(new Event("draw"));
    });
  }

  /** Where rows are too many to be tall, those of an example or of the selection have all the room. */
  layOut() {
    const { rows } = this.run;
    const isWanted = (/** @type {number} */ row) => this.example?.roles.has(row) ?? this.selection.has(rows[row]);
    this.shown = [...rows.keys()].filter((row) => rows.length <= MOST_TALL_ROWS || isWanted(row));
    this.places = new Map(this.shown.map((row, place) => [row, place]));
    const fitting = Math.max(1, Math.min(TALLEST_ROW, Math.floor(TALLEST_VIEW / this.shown.length)));
    this.rowHeight = this.wantsTallRows ? Math.max(TALL_ROW, fitting) : fitting;
    const all = this.shown.length * this.rowHeight;
    this.height = AXIS_HEIGHT + Math.min(all, TALLEST_VIEW);
    this.box.style.height = this.canvas.style.height = `${this.height}px`;
    find("#lanes div", HTMLElement).style.height = `${AXIS_HEIGHT + all - this.height}px`;
    this.width = Math.max(1, this.canvas.clientWidth - LABEL_WIDTH);
    const taller = find("#taller", HTMLElement);
    taller.hidden = fitting >= TALL_ROW;
    taller.textContent = this.wantsTallRows ? "Thinner rows" : "Taller rows";
  }
}
