// Draws a chart as SVG. It has:
//   x, y: axes, each with a name, and optionally log, percent, zero, whole, ticks or categories;
//   series: each with a kind (bars, line, dots, points), a name, a color, x and y, and optionally width and spread;
//   rules: dashed lines at an x or a y; and optionally a title and a badge.
// Bars are stacked, and their x are the edges between them. A null breaks a line.

function linearTicks(low, high, count, whole) {
  const rough = (high - low) / count, power = 10 ** Math.floor(Math.log10(rough));
  const step = Math.max([1, 2, 5, 10].find((factor) => factor * power >= rough) * power, whole ? 1 : 0);
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, number) => (first + number) * step);
}

function logTicks(low, high, count) {
  const powers = Array.from({ length: 25 }, (_, number) => 10 ** (number - 12));
  const within = (factors) => powers.flatMap((power) => factors.map((f) => f * power)).filter((t) => t >= low && t <= high);
  const ticks = [[1, 2, 5], [1, 3]].map(within).find((each) => each.length <= count + 1) ?? within([1]);
  if (ticks.length < 2) return linearTicks(low, high, count);
  return ticks.filter((_, number) => number % Math.ceil(ticks.length / (count + 2)) === 0);
}

function tickLabel(axis, value) {
  if (axis.categories) return axis.categories[value];
  if (axis.percent) return `${rounded(100 * value)}%`;
  if (value > 0 && value < 1e-4) return Number(value.toPrecision(4)).toExponential();
  return value.toLocaleString("en", { notation: value >= 1e4 ? "compact" : "standard", maximumSignificantDigits: 4 });
}

// Returns the function from a value to its pixel, with the axis's ticks as a property.
function scaleOf(axis, values, from, to, nTicks) {
  const known = values.filter((value) => value !== null && (!axis.log || value > 0));
  const [forth, back] = axis.log ? [Math.log, Math.exp] : [Number, Number];
  let low = forth(Math.min(...known, axis.zero ? 0 : Infinity)), high = forth(Math.max(...known));
  const margin = 0.04 * (high - low) || 0.5;
  [low, high] = axis.categories ? [-0.5, axis.categories.length - 0.5] : [axis.zero ? low : low - margin, high + margin];
  const scale = (value) => +(from + ((forth(value) - low) / (high - low)) * (to - from)).toFixed(1);
  const ticks = axis.ticks ?? axis.categories?.map((_, number) => number);
  scale.ticks = ticks ?? (axis.log ? logTicks : linearTicks)(back(low), back(high), nTicks, axis.whole);
  return scale;
}

function barShapes(stack, x, y) {
  const tops = stack[0].y.map(() => y(0));
  return stack.map((series) => {
    const bars = series.y.map((count, at) => {
      const bottom = tops[at];
      tops[at] -= count && Math.max(y(0) - y(count), 2.5); // so that a single cell shows
      return `M${x(series.x[at])},${bottom}V${tops[at]}H${x(series.x[at + 1])}V${bottom}Z`;
    });
    return shape("path", { d: bars.join(""), style: `fill:${series.color}` });
  });
}

// `shift` moves a series sideways by some pixels, so that whiskers do not cover each other.
function lineShapes(series, x, y, shift) {
  const stroke = (d, width) => shape("path", { d, stroke: series.color, "stroke-width": width });
  const each = (piece) => series.y.map((value, at) => (value === null ? "" : piece(x(series.x[at]) + shift, y(value), at))).join("");
  const line = each((across, up, at) => `${at && series.y[at - 1] !== null ? "L" : "M"}${across},${up}`);
  const dots = each((across, up) => `M${across},${up}h0`);
  if (series.kind !== "points") return [stroke(series.kind === "line" ? line : dots, series.width ?? 1.5)];
  const spread = (at, sign) => y(series.y[at] + sign * series.spread[at]);
  const whiskers = series.spread ? each((across, _, at) => `M${across},${spread(at, -1)}V${spread(at, 1)}`) : "";
  return [stroke(whiskers, 1), stroke(line, 1.8), stroke(dots, series.y.length > 25 ? 4 : 7)];
}

function chartLegend({ series, rules = [] }) {
  const named = series.filter((each) => each.name).map((each) => element("span", {}, swatch(each.color), each.name));
  const dashed = rules.slice(0, 1).map((rule) => element("span", {}, element("i", { class: "swatch rule" }), rule.name));
  return element("div", { class: "legend" }, ...named, ...dashed);
}

function drawChart(figure, chart, width) {
  const { series, rules = [] } = chart, isStack = series[0].kind === "bars";
  const height = Math.min(Math.max(0.62 * width, 130), 360);
  const box = { left: chart.y.name ? 56 : 38, right: width - 10, top: 8, bottom: height - (chart.x.name ? 36 : 20) };
  const reach = (each) => each.y.flatMap((y, at) => (each.spread ? [y - each.spread[at], y + each.spread[at]] : [y]));
  const heights = isStack ? series[0].y.map((_, at) => series.reduce((sum, each) => sum + each.y[at], 0)) : series.flatMap(reach);
  const ruled = (axis) => rules.map((rule) => rule[axis] ?? null);
  const x = scaleOf(chart.x, [...series.flatMap((each) => each.x), ...ruled("x")], box.left, box.right, width / 75);
  const yAxis = isStack ? { ...chart.y, zero: true, whole: true } : chart.y;
  const y = scaleOf(yAxis, [...heights, ...ruled("y")], box.bottom, box.top, height / 45);
  const across = (value) => `M${box.left},${y(value)}H${box.right}`;
  const letters = Math.floor((box.right - box.left) / (chart.x.categories?.length ?? 1) / 6.5);
  const fitted = (text) => (text.length > letters ? `${text.slice(0, letters - 1)}…` : text);
  const svg = shape(
    "svg",
    { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": [chart.title, chart.y.name, chart.x.name].filter(Boolean).join(", ") },
    shape("path", { class: "grid", d: y.ticks.map(across).join("") }),
    ...(isStack ? barShapes(series, x, y) : series.flatMap((each, at) => lineShapes(each, x, y, each.spread ? 3 * (at - series.length / 2) : 0))),
    shape("path", { class: "axis", d: `M${box.left},${box.bottom}H${box.right}${x.ticks.map((t) => `M${x(t)},${box.bottom}v3`).join("")}` }),
    ...rules.map((rule) => shape("path", { class: "rule", d: "x" in rule ? `M${x(rule.x)},${box.top}V${box.bottom}` : across(rule.y) })),
    ...x.ticks.map((tick) => shape("text", { x: x(tick), y: box.bottom + 15 }, fitted(tickLabel(chart.x, tick)))),
    ...y.ticks.map((tick) => shape("text", { class: "tick-y", x: box.left - 5, y: y(tick) }, tickLabel(chart.y, tick))),
    shape("text", { class: "title", x: (box.left + box.right) / 2, y: height - 4 }, chart.x.name ?? ""),
    shape("text", { class: "title", transform: `translate(11 ${(box.top + box.bottom) / 2}) rotate(-90)` }, chart.y.name ?? ""),
  );
  const badge = chart.badge ? [" ", element("span", { class: "badge" }, chart.badge)] : [];
  figure.replaceChildren(element("b", {}, chart.title ?? "", ...badge), chartLegend(chart), svg);
}
