// The tree of stacks that `flame.rs` packs.

/**
 * Nodes are places in its lists. The root is first, and a node comes after its parent.
 * @typedef {object} PackedStacks
 * @property {number[]} parent
 * @property {number[]} name
 * @property {string[]} kind Its class in the style.
 * @property {number[]} total In microseconds.
 * @property {number[]} change From the first run to the last, in a comparison.
 * @property {string[][]} names Each is short and whole.
 */

export class Stacks {
  /** @param {PackedStacks} data */
  constructor(data) {
    this.parent = data.parent;
    this.kind = data.kind;
    this.shortName = data.name.map((it) => data.names[it][0]);
    this.wholeName = data.name.map((it) => data.names[it][1]);
    this.total = data.total.map((it) => it * 1000);
    this.change = data.change.map((it) => it * 1000);
    /** @type {number[][]} */
    this.children = data.parent.map(() => []);
    /** The call of a runtime, or else the program's function, for which a node's time is spent. */
    this.owner = [0];
    for (let node = 1; node < data.parent.length; node++) {
      this.children[data.parent[node]].push(node);
      const above = this.owner[data.parent[node]];
      this.owner.push(this.kind[node] === "sleep" && above !== 0 && this.kind[above] !== "sleep" ? above : node);
    }
  }

  /** A node's callers from the root on, and itself. @param {number} node */
  path(node) {
    const path = [node];
    while (path[0] !== 0) path.unshift(this.parent[path[0]]);
    return path;
  }

  /**
   * Adds each node's own time to its callers'.
   * @param {number[]} own
   */
  summed(own) {
    const totals = [...own];
    for (let node = totals.length - 1; node > 0; node--) totals[this.parent[node]] += totals[node];
    return totals;
  }

  /**
   * For each node, whether it or one of its callers passes a test.
   * @param {(node: number) => boolean} test
   */
  within(test) {
    const isWithin = [false];
    for (let node = 1; node < this.parent.length; node++) isWithin.push(isWithin[this.parent[node]] || test(node));
    return isWithin;
  }
}
