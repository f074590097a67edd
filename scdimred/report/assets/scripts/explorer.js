// The picture of the cells, with its legend, its tree and its search.
class Explorer {
  shown = { groups: [], codes: [] }; // a column of obs, or a cut of the tree
  picked = new Set(); // of its groups
  scale = null; // a gene or a measure, which then gives the colours
  message = "";
  angles = null; // of the 3D view, while that is on

  static async load(data, genes) {
    const explorer = Object.assign(new Explorer(), { data, order: shuffled(data.drawn) });
    explorer.points = await unpackPoints(data.points);
    explorer.space = data.space && (await unpackPoints(data.space));
    for (const each of data.colorings) each.codes = await unpack(each.codes, Int16Array);
    const [clusters] = data.colorings;
    explorer.tree = data.tree && new ClusterTree(data.tree, await unpack(data.tree.leaves, Int16Array), clusters);
    explorer.scales = await Scales.load(data.measures, genes, clusters);
    explorer.connect();
    explorer.choose(0);
    drawToFit(byId("thumbnail"), () => explorer.drawThumbnail());
    drawToFit(byId("explorer"), () => explorer.drawPicture());
    return explorer;
  }

  connect() {
    [...byId("colorings").children].forEach((button, number) => (button.onclick = () => this.choose(number)));
    byId("search").oninput = byId("search").onfocus = () => this.search(false);
    byId("search").onchange = () => this.search(true);
    byId("scale").querySelector("i").style.background = `linear-gradient(to right, ${RAMP_STOPS.map((each) => `rgb(${each})`)})`;
    for (const chip of document.querySelectorAll(".gene")) {
      if (!this.scales.numbers.has(chip.textContent)) continue;
      chip.classList.add("known");
      chip.onclick = () => {
        byId("search").value = chip.textContent;
        byId("explorer").scrollIntoView({ block: "nearest" });
        this.search(true);
      };
    }
    if (this.tree) this.connectLevels();
    if (this.space) this.connectTurning();
  }

  connectLevels() {
    const slider = byId("level").querySelector("input");
    Object.assign(slider, { min: this.tree.nRoots, max: this.tree.nLeaves, oninput: () => this.cut(+slider.value) });
    for (const name of ["coarse", "default", "fine"]) {
      const button = element("button", { type: "button", value: this.tree.levels[name] }, name);
      button.onclick = () => this.cut(+button.value);
      byId("level").querySelector(".choices").append(button);
    }
  }

  connectTurning() {
    const turn = (right, down) => {
      this.angles = [this.angles[0] + right, this.angles[1] + down];
      this.drawPicture();
    };
    byId("turn").onclick = () => {
      this.angles = this.angles ? null : [0.6, 0.4];
      press([byId("turn")], () => Boolean(this.angles));
      this.drawPicture();
    };
    const deep = byId("deep"), steps = { ArrowLeft: [-0.15, 0], ArrowRight: [0.15, 0], ArrowUp: [0, -0.15], ArrowDown: [0, 0.15] };
    deep.onpointerdown = (event) => deep.setPointerCapture(event.pointerId);
    deep.onpointermove = (event) => void (event.buttons && turn(event.movementX / 120, event.movementY / 120));
    deep.onkeydown = (event) => {
      if (!steps[event.key]) return;
      event.preventDefault();
      turn(...steps[event.key]);
    };
  }

  choose(number) {
    press(byId("colorings").children, (own) => own === number);
    byId("search").value = "";
    this.scale = null;
    byId("level").hidden = byId("branches").hidden = !(this.tree && number === 0);
    if (byId("level").hidden) this.show(this.data.colorings[number] ?? this.shown);
    else this.cut(this.tree.levels.default);
  }

  cut(count) {
    const buttons = byId("level").querySelectorAll("button");
    byId("level").querySelector("input").value = count;
    byId("level").querySelector("b").textContent = `${count} cluster${count === 1 ? "" : "s"}`;
    press(buttons, (number) => +buttons[number].value === count);
    this.show(this.tree.cut(count));
    drawBranches(byId("branches"), this.shown, (rows, title) => this.pick(rows, `${title}.`));
  }

  show(shown) {
    this.shown = shown;
    this.drawLegend();
    this.pick([]);
  }

  pick(rows, message = "") {
    const isSame = rows.length === this.picked.size && rows.every((row) => this.picked.has(row));
    this.picked = new Set(isSame ? [] : rows);
    this.message = isSame ? "" : message;
    press(byId("legend").children, (row) => this.picked.has(row));
    this.drawPicture();
  }

  async search(isFinished) {
    const text = byId("search").value;
    byId("suggestions").replaceChildren(...this.scales.suggest(text).map((value) => element("option", { value })));
    const scale = await this.scales.find(text, this.data.drawn);
    if (text !== byId("search").value) return; // the reader has typed on
    this.scale = scale;
    this.message = !scale && isFinished && text.trim() ? `This page has no gene or measure named “${text}”.` : "";
    this.drawLegend();
    this.drawPicture();
  }

  drawLegend() {
    const { groups, codes, splits } = this.shown, sums = groups.map(() => [0, 0]);
    this.scale?.values.forEach((value, cell) => {
      if (codes[cell] >= 0 && value >= 0) sums[codes[cell]] = [sums[codes[cell]][0] + value, sums[codes[cell]][1] + 1];
    });
    const means = sums.map(([sum, count]) => sum / (count || 1)), max = Math.max(...means) || 1;
    const rows = groups.map(({ name, color, cells, note }, row) => {
      const text = element("span", { class: "text" }, element("span", { class: "label" }, name), " ", element("small", {}, note ?? ""));
      const bar = this.scale ? [element("i", { class: "mean", style: `--mean:${(100 * means[row]) / max}%` })] : [];
      const size = element("small", { class: "cells" }, counted(cells));
      const button = element("button", { type: "button", "aria-pressed": this.picked.has(row) }, swatch(color), text, ...bar, size);
      button.onclick = () => this.pick([row]);
      return button;
    });
    byId("legend").replaceChildren(...rows);
    byId("tree").style.setProperty("--rows", splits ? rows.length : 0);
    byId("hint").textContent = [
      groups.length ? `Click a name${splits ? " or a fork" : ""} to pick out its cells.` : "",
      splits ? "The further left a fork is, the more likely its two sides are different cell types. The tree uses no labels." : "",
      this.scale && groups.length ? `The bars compare the groups' means of ${this.scale.name.replace(", group mean", "")}.` : "",
    ].join(" ");
  }

  drawThumbnail() {
    const [context, side] = cleared(byId("thumbnail")), { groups = [], codes = [] } = this.data.colorings[0] ?? {};
    drawDots(context, side, this.points, this.order, (cell) => groups[codes[cell]]?.color ?? "#8793a5");
    drawNames(context, side, groups);
  }

  drawPicture() {
    const { groups, codes, image } = this.shown, { scale, picked, angles } = this;
    const hasImage = Boolean(image && !scale && !angles);
    byId("image").hidden = !hasImage;
    if (hasImage) Object.assign(byId("image"), { src: image, className: picked.size ? "faded" : "" });
    byId("flat").hidden = Boolean(angles);
    byId("deep").hidden = !angles;

    const isLit = (cell) => !picked.size || picked.has(codes[cell]);
    const colorOf = (cell) => {
      if (!isLit(cell)) return "#eceef1";
      if (scale) return RAMP[Math.round(255 * scale.values[cell])] ?? "#f4f6f9";
      return groups[codes[cell]]?.color ?? (groups.length ? GREY : "#8793a5");
    };
    const [points, heights] = angles ? turned(this.space, ...angles) : [this.points, scale?.values];
    const cells = hasImage ? this.order.filter((cell) => picked.size && isLit(cell)) : [...this.order];
    cells.sort((a, b) => isLit(a) - isLit(b) || (heights?.[a] || 0) - (heights?.[b] || 0));
    const [context, side] = cleared(byId(angles ? "deep" : "flat"));
    drawDots(context, side, points, cells, colorOf);
    if (!angles) drawNames(context, side, groups.filter((_, row) => !picked.size || picked.has(row)));

    byId("scale").hidden = !scale;
    const [name, low, , high] = byId("scale").children;
    if (scale) [name.textContent, low.textContent, high.textContent] = [scale.name, ...[...scale.range].map(rounded)];
    byId("caption").textContent = this.caption(hasImage);
  }

  // Says what is drawn, and of how many cells.
  caption(hasImage) {
    const { cells, drawn, flat, deep } = this.data, { groups, codes } = this.shown;
    const which = hasImage || drawn === cells ? `all ${counted(cells)} cells` : `a sample of ${counted(drawn)} of the ${counted(cells)} cells`;
    const sentences = [this.angles ? `Three dimensions of the ${deep}, for ${which}. Drag to turn.` : `The ${flat} of ${which}.`];
    if (this.picked.size) {
      const total = [...this.picked].reduce((sum, row) => sum + groups[row].cells, 0);
      const lit = codes.filter((code) => this.picked.has(code)).length;
      const count = lit === total ? `all ${counted(total)}` : `a sample of ${counted(lit)} of the ${counted(total)}`;
      sentences.push(`In colour: ${count} cells that you picked.`);
    } else if (hasImage) sentences.push("Where cells overlap, their colours mix.");
    else if (!this.scale && codes.includes(-1)) sentences.push("Grey cells are in none of the listed groups.");
    if (this.scale && !this.angles) sentences.push("High values are drawn on top.");
    return [this.message, ...sentences, this.scale?.note].filter(Boolean).join(" ");
  }
}
