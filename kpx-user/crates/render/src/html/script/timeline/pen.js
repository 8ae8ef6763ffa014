// Draws spans and words on the timeline's canvas, in the theme's colours.

/**
 * @import { Span } from "./events.js"
 * @import { TimelineView } from "./view.js"
 */
import { overlapping } from "./events.js";
import { LABEL_WIDTH } from "./view.js";

const COLOURS = ["compute", "mpi", "wait", "preempted", "sleep", "ink", "faint", "card", "page", "path", "link"];
/** From this height a share is drawn as a height, and below it as a strength. */
const TALL_LANE = 10;

export class Pen {
  /** Clears the canvas. @param {TimelineView} view */
  constructor(view) {
    const { canvas } = view;
    this.view = view;
    canvas.width = canvas.clientWidth * devicePixelRatio;
    canvas.height = view.height * devicePixelRatio;
    this.context = /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d"));
    this.context.scale(devicePixelRatio, devicePixelRatio);
    this.context.font = "11.5px system-ui, sans-serif";
    this.context.textBaseline = "middle";
    this.context.imageSmoothingEnabled = false;
    this.strip = /** @type {OffscreenCanvasRenderingContext2D} */ (new OffscreenCanvas(view.width, 1).getContext("2d"));
    const style = getComputedStyle(canvas);
    /** Each is `#rrggbb`. */
    this.colours = Object.fromEntries(COLOURS.map((name) => [name, style.getPropertyValue(`--${name}`)]));
  }

  /** @type {(colour: string, x: number, y: number, width: number, height: number, alpha?: number) => void} */
  fill(colour, x, y, width, height, alpha = 1) {
    this.context.globalAlpha = alpha;
    this.context.fillStyle = this.colours[colour] ?? colour;
    this.context.fillRect(x, y, width, height);
    this.context.globalAlpha = 1;
  }

  /** @type {(colour: string, x: number, y: number, width: number, height: number) => void} */
  outline(colour, x, y, width, height) {
    this.context.strokeStyle = this.colours[colour];
    this.context.lineWidth = 2;
    this.context.strokeRect(x, y, width, height);
  }

  /**
   * Only if it fits, as a part of a name or a number would mislead.
   * @type {(text: string, colour: string, left: number, right: number, y: number) => void}
   */
  write(text, colour, left, right, y) {
    if (right - left < 20 || this.context.measureText(text).width + 6 > right - left) return;
    this.context.fillStyle = this.colours[colour] ?? colour;
    this.context.fillText(text, left + 4, y + 0.5);
  }

  /** The share of each column of pixels that some spans cover. @param {Span[]} spans */
  coverage(spans) {
    const shares = new Float32Array(this.view.width);
    for (const span of overlapping(spans, this.view)) {
      const [from, to] = this.view.edges(span).map((it) => it - LABEL_WIDTH);
      for (let x = Math.floor(from); x < to; x++) shares[x] += Math.min(to, x + 1) - Math.max(from, x);
    }
    return shares;
  }

  /**
   * In a tall lane, whatever is there gets at least a mark by which it can be found.
   * @type {(colour: string, shares: Float32Array, y: number, height: number) => void}
   */
  shares(colour, shares, y, height) {
    if (height < TALL_LANE) return this.strengths(colour, shares, y, height);
    const level = (/** @type {number} */ x) => (shares[x] > 0 ? Math.max(1, Math.round(Math.min(1, shares[x]) * height)) : 0);
    for (let from = 0, to = 1; from < shares.length; from = to++) {
      const filled = level(from);
      while (to < shares.length && level(to) === filled) to++;
      if (filled > 0) this.fill(colour, LABEL_WIDTH + from, y + height - filled, to - from, filled);
    }
  }

  /**
   * As one image, since a thousand thin rows have too many rectangles.
   * @type {(colour: string, shares: Float32Array, y: number, height: number) => void}
   */
  strengths(colour, shares, y, height) {
    const { strip } = this;
    const image = strip.createImageData(shares.length, 1);
    const rgb = Number.parseInt(this.colours[colour].slice(1), 16);
    for (let x = 0; x < shares.length; x++) {
      image.data[4 * x] = rgb >> 16;
      image.data[4 * x + 1] = (rgb >> 8) & 255;
      image.data[4 * x + 2] = rgb & 255;
      image.data[4 * x + 3] = 255 * shares[x];
    }
    strip.putImageData(image, 0, 0);
    this.context.drawImage(strip.canvas, LABEL_WIDTH, y, shares.length, height);
  }

  /** @type {(colour: string, ends: number[], width: number) => void} */
  arrow(colour, [x0, y0, x1, y1], width) {
    const { context } = this;
    const [angle, head] = [Math.atan2(y1 - y0, x1 - x0), Math.min(10, 7 * width)];
    context.strokeStyle = context.fillStyle = this.colours[colour];
    context.lineWidth = width;
    context.beginPath();
    context.moveTo(x0, y0);
    context.lineTo(x1, y1);
    context.stroke();
    context.beginPath();
    context.moveTo(x1, y1);
    for (const side of [-0.42, 0.42]) context.lineTo(x1 - head * Math.cos(angle + side), y1 - head * Math.sin(angle + side));
    context.fill();
  }
}
