// The tree of clusters, as in clustering/tree.py: the leaves are the first nodes, and splits follow, the weakest first.
const FORK_GAP = 0.08; // the least distance from a fork to the next, in units of strength

class ClusterTree {
  constructor(data, leaves, clusters) {
    Object.assign(this, data, { leaves, clusters, nLeaves: data.leafCells.length });
    this.nRoots = this.nLeaves - this.children.length;
  }

  childrenOf(node) {
    return this.children[node - this.nLeaves];
  }

  leavesOf(node) {
    return node < this.nLeaves ? [node] : this.childrenOf(node).flatMap((child) => this.leavesOf(child));
  }

  // Returns the genes that set a node apart from its sibling.
  genesOf(node) {
    const split = this.children.findIndex((pair) => pair.includes(node));
    return split < 0 ? [] : this.genes[split][this.children[split].indexOf(node)];
  }

  // Returns the groups of a cut from top to bottom, each drawn cell's group, and the splits that make it.
  cut(count) {
    const firstSplit = 2 * this.nLeaves - count, tips = [], splits = [];
    const largestFirst = (nodes) => [...nodes].sort((a, b) => this.sizes[b] - this.sizes[a] || a - b);
    const visit = (node) => {
      if (node < firstSplit) return { x: 1, y: tips.push(node) - 0.5, rows: [tips.length - 1] };
      const sides = largestFirst(this.childrenOf(node)).map(visit), strength = this.strengths[node - this.nLeaves];
      const x = Math.min(1 - strength, sides[0].x - FORK_GAP, sides[1].x - FORK_GAP);
      const split = { x, y: (sides[0].y + sides[1].y) / 2, rows: sides.flatMap((side) => side.rows) };
      splits.push({ ...split, sides, strength, genes: largestFirst(this.childrenOf(node)).map((child) => this.genesOf(child)) });
      return split;
    };
    const inner = new Set(this.children.flat());
    largestFirst([...this.sizes.keys()].filter((node) => !inner.has(node))).forEach(visit);

    const bySize = largestFirst(tips), rowOf = [], isDefault = count === this.levels.default;
    const groups = tips.map((node, row) => {
      const leaves = this.leavesOf(node);
      leaves.forEach((leaf) => (rowOf[leaf] = row));
      const within = [...new Set(leaves.map((leaf) => this.clusters.groups[this.leafClusters[leaf]]))].filter(Boolean);
      if (isDefault && within.length) return within[0];
      const cells = leaves.reduce((sum, leaf) => sum + this.leafCells[leaf], 0);
      const kin = `${count > this.levels.default ? "in " : ""}${this.clusters.key} ${within.map((each) => each.name).join(" + ")}`;
      const note = [this.genesOf(node).slice(0, 3).join(", "), kin].filter(Boolean).join("\n");
      return { name: this.prefix + bySize.indexOf(node), color: this.colors[node], place: this.places[node], cells, note };
    });
    const codes = Int16Array.from(this.leaves, (leaf) => rowOf[leaf] ?? -1);
    return { groups, codes, splits, image: isDefault ? this.clusters.image : null };
  }
}

// Draws the branches beside the rows of a cut. Strong splits lie to the left.
function drawBranches(box, { groups, splits }, pick) {
  const left = Math.min(0, ...splits.map((split) => split.x));
  const paths = splits.map(({ x, sides: [upper, lower] }) => `M${upper.x},${upper.y}H${x}V${lower.y}H${lower.x}`);
  const buttons = splits.map(({ x, y, rows, strength, genes }) => {
    const sides = genes.map((each) => each.slice(0, 3).join(", ") || "no gene");
    const title = `A split of strength ${strength.toFixed(2)}: ${sides[0]} above, ${sides[1]} below`;
    const button = element("button", { title, style: `left:${(100 * (x - left)) / (1 - left)}%;top:${(100 * y) / groups.length}%` });
    button.onclick = () => pick(rows, title);
    return button;
  });
  const viewBox = `${left} 0 ${1 - left} ${groups.length}`;
  box.replaceChildren(shape("svg", { viewBox, preserveAspectRatio: "none" }, shape("path", { d: paths.join("") })), ...buttons);
}
