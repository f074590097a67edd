// Draws cells as dots on a square canvas. Coordinates run from 0 to 1, upwards.
const RAMP_STOPS = [[222, 224, 228], [253, 204, 120], [240, 110, 50], [175, 25, 80], [60, 10, 95]];
const RAMP = Array.from({ length: 256 }, (_, level) => {
  const place = (level / 256) * (RAMP_STOPS.length - 1), [below, above] = RAMP_STOPS.slice(Math.floor(place));
  return `rgb(${below.map((value, channel) => Math.round(value + (place % 1) * (above[channel] - value)))})`;
});

// Returns a cleared context, and the side of the canvas in CSS pixels. It has enough pixels to print sharply.
function cleared(canvas) {
  const side = canvas.clientWidth || 600, context = canvas.getContext("2d"), density = Math.max(devicePixelRatio, 2);
  canvas.width = canvas.height = side * density;
  context.scale(density, density);
  return [context, side];
}

// Returns the cells in an order that puts no group on top, and is the same each time.
function shuffled(count) {
  const key = (cell) => (Math.sin(cell + 1) * 1e5) % 1;
  return Array.from({ length: count }, (_, cell) => cell).sort((a, b) => key(a) - key(b));
}

function drawDots(context, side, points, cells, colorOf) {
  const radius = (side / 600) * Math.min(Math.max(130 / Math.sqrt(points.length / 2), 1.3), 5);
  for (const cell of cells) {
    context.fillStyle = colorOf(cell);
    context.beginPath();
    context.arc(side * points[2 * cell], side * (1 - points[2 * cell + 1]), radius, 0, 2 * Math.PI);
    context.fill();
  }
}

// Names on the picture tell groups apart without colour. The larger group wins where two would overlap.
function drawNames(context, side, groups) {
  if (groups.reduce((letters, { name }) => letters + Math.min(name.length, 24), 0) > side) return; // they would hide the cells
  const taken = [];
  Object.assign(context, { font: "600 12px system-ui, sans-serif", textAlign: "center", textBaseline: "middle" });
  Object.assign(context, { lineWidth: 4, lineJoin: "round", strokeStyle: "#fff", fillStyle: "#1b2330" });
  for (const { name, place } of groups.filter((each) => each.place.length).sort((a, b) => b.cells - a.cells)) {
    const text = name.length > 24 ? `${name.slice(0, 22)}…` : name, half = context.measureText(text).width / 2 + 2;
    const x = Math.min(Math.max(place[0] * side, half), side - half);
    const y = Math.min(Math.max((1 - place[1]) * side, 8), side - 8);
    if (taken.some((box) => Math.abs(box.x - x) < box.half + half && Math.abs(box.y - y) < 15)) continue;
    taken.push({ x, y, half });
    context.strokeText(text, x, y);
    context.fillText(text, x, y);
  }
}

// Turns points in three dimensions, whose radius is an eighth. Returns them in two, and each one's nearness.
function turned(space, yaw, pitch) {
  const count = space.length / 3, points = new Float32Array(2 * count), depths = new Float32Array(count);
  for (let cell = 0; cell < count; cell++) {
    const [x, y, z] = [0, 1, 2].map((axis) => 8 * (space[3 * cell + axis] - 0.5));
    const away = z * Math.cos(yaw) - x * Math.sin(yaw);
    points[2 * cell] = 0.5 + 0.48 * (x * Math.cos(yaw) + z * Math.sin(yaw));
    points[2 * cell + 1] = 0.5 + 0.48 * (y * Math.cos(pitch) - away * Math.sin(pitch));
    depths[cell] = y * Math.sin(pitch) + away * Math.cos(pitch);
  }
  return [points, depths];
}
