// What the search can colour the picture by: QC measures, top markers cell by cell, and other genes by group.
// `find` gives a scale: a name, the range of its values, and each drawn cell's value from 0 to 1, or NaN.
class Scales {
  static async load(measures, genes, clusters) {
    const scales = Object.assign(new Scales(), { measures, genes, clusters, names: [], numbers: new Map() });
    if (genes) {
      scales.names = JSON.parse(new TextDecoder().decode(await unpack(genes.names, Uint8Array)));
      scales.means = await unpack(genes.means, Uint8Array);
      scales.ranges = await unpack(genes.ranges, Float32Array);
    }
    // A name as typed wins over one in another case, and a better marker over a worse one.
    for (const spelling of [String, (name) => name.toLowerCase()]) {
      scales.names.forEach((names, gene) => {
        for (const name of names.map(spelling)) if (!scales.numbers.has(name)) scales.numbers.set(name, gene);
      });
    }
    return scales;
  }

  suggest(text) {
    const typed = text.trim().toLowerCase();
    const measures = this.measures.map((each) => each.name).filter((name) => name.includes(typed));
    const genes = this.names.filter((names) => names.some((name) => name.toLowerCase().startsWith(typed)));
    return [...measures, ...genes.slice(0, 20).map(([symbol]) => symbol)];
  }

  async find(text, count) {
    const typed = text.trim(), gene = this.numbers.get(typed) ?? this.numbers.get(typed.toLowerCase());
    const measure = this.measures.find((each) => each.name === typed.toLowerCase());
    if (measure) {
      const values = Float32Array.from(await unpack(measure.levels, Uint8Array), (level) => (level < 255 ? level / 254 : NaN));
      return { ...measure, values, note: measure.log ? "The colours are on a logarithmic scale." : "" };
    }
    if (gene === undefined) return null;
    const level = (bytes, at) => ((bytes[at >> 1] >> (4 * (at & 1))) & 15) / 15; // two to a byte
    const name = this.names[gene][0], marker = this.genes.markers[gene];
    if (marker) {
      const bytes = await unpack(marker.levels, Uint8Array);
      const values = Float32Array.from({ length: count }, (_, cell) => level(bytes, cell));
      return { name, range: marker.range, values, note: `Each cell has its own value of ${name}, in 16 steps.` };
    }
    const { key, codes } = this.clusters, first = (2 * gene * this.means.length) / this.names.length;
    const values = Float32Array.from(codes, (code) => (code < 0 ? NaN : level(this.means, first + code)));
    const note = `${name} is not among the top ${this.genes.markers.length} markers, so each cell has the mean of its ${key} group.`;
    return { name: `${name}, group mean`, range: this.ranges.subarray(2 * gene, 2 * gene + 2), values, note };
  }
}
