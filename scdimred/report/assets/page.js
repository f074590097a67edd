"use strict";
const views = JSON.parse(document.getElementById("views").textContent);
const decode = (text) => new Uint16Array(Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0)).buffer);
const [picture, flat, deep, legend] = ["picture", "flat", "deep", "legend"].map((id) => document.getElementById(id));
const choices = [...document.querySelectorAll(".choices button")];
const points = decode(views.points);
const space = deep && Float32Array.from(decode(views.space), (value) => (value - 32768) / 8192);
const GREY = "#d9d9d9";
let coloring, codes, picked, yaw = 0.6, pitch = 0.4;

function clear(canvas) {
  const side = canvas.clientWidth, context = canvas.getContext("2d");
  canvas.width = canvas.height = side * devicePixelRatio;
  context.scale(devicePixelRatio, devicePixelRatio);
  return [context, side];
}

function dot(context, x, y, radius, color) {
  context.fillStyle = color;
  context.beginPath();
  context.arc(x, y, radius, 0, 2 * Math.PI);
  context.fill();
}

// Names on the picture tell groups apart without colour. The larger group wins where two would overlap.
function drawNames(context, side, categories) {
  const taken = [];
  Object.assign(context, { font: "600 12px system-ui, sans-serif", textAlign: "center", textBaseline: "middle" });
  Object.assign(context, { lineWidth: 5, lineJoin: "round", strokeStyle: "#fff", fillStyle: "#1b2330" });
  for (const { name, place } of categories.filter((each) => each.place.length).sort((a, b) => b.cells - a.cells)) {
    const half = context.measureText(name).width / 2 + 2;
    const x = Math.min(Math.max(place[0] * side, half), side - half);
    const y = Math.min(Math.max((1 - place[1]) * side, 8), side - 8);
    if (half > side / 2 || taken.some((box) => Math.abs(box.x - x) < box.half + half && Math.abs(box.y - y) < 14)) continue;
    taken.push({ x, y, half });
    context.strokeText(name, x, y);
    context.fillText(name, x, y);
  }
}

function drawFlat() {
  const [context, side] = clear(flat), chosen = coloring.categories[picked];
  picture.style.filter = chosen ? "grayscale(1) opacity(0.3)" : "";
  codes.forEach((code, cell) => {
    if (code === picked) dot(context, (points[2 * cell] / 65535) * side, (1 - points[2 * cell + 1] / 65535) * side, 2, chosen.color);
  });
  drawNames(context, side, chosen ? [chosen] : coloring.categories);
}

function drawDeep() {
  if (!deep) return;
  const [context, side] = clear(deep), radius = Math.min(Math.max(100 / Math.sqrt(codes.length), 1), 4);
  const placed = Array.from(codes, (code, cell) => {
    const [x, y, z] = space.subarray(3 * cell, 3 * cell + 3);
    const away = z * Math.cos(yaw) - x * Math.sin(yaw);
    return {
      code,
      x: x * Math.cos(yaw) + z * Math.sin(yaw),
      y: y * Math.cos(pitch) - away * Math.sin(pitch),
      depth: y * Math.sin(pitch) + away * Math.cos(pitch) + (code === picked ? 100 : 0),
    };
  });
  context.globalAlpha = 0.85;
  for (const { code, x, y } of placed.sort((a, b) => a.depth - b.depth)) {
    const color = (picked === null || code === picked ? coloring.categories[code]?.color : GREY) ?? GREY;
    dot(context, side * (0.5 + 0.48 * x), side * (0.5 - 0.48 * y), radius, color);
  }
}

function pick(number) {
  picked = number;
  [...legend.children].forEach((button, own) => button.setAttribute("aria-pressed", own === picked));
  drawFlat();
  drawDeep();
}

function legendEntry({ name, color, cells }, number) {
  const [button, swatch, label, size] = ["button", "i", "span", "small"].map((tag) => document.createElement(tag));
  swatch.style.background = color;
  label.textContent = name;
  size.textContent = cells.toLocaleString("en");
  button.append(swatch, label, size);
  button.disabled = number === coloring.categories.length;
  button.onclick = () => pick(picked === number ? null : number);
  return button;
}

function choose(number) {
  coloring = views.colorings[number];
  codes = decode(coloring.codes);
  picture.src = coloring.image;
  choices.forEach((button, own) => button.setAttribute("aria-pressed", own === number));
  const others = coloring.others ? [{ name: "other or none", color: GREY, cells: coloring.others }] : [];
  legend.replaceChildren(...[...coloring.categories, ...others].map(legendEntry));
  pick(null);
}

function turn(right, down) {
  yaw += right;
  pitch += down;
  drawDeep();
}

if (deep) {
  deep.onpointerdown = (event) => deep.setPointerCapture(event.pointerId);
  deep.onpointermove = (event) => event.buttons && turn(event.movementX / 120, event.movementY / 120);
  deep.onkeydown = (event) => {
    const step = { ArrowLeft: [-0.15, 0], ArrowRight: [0.15, 0], ArrowUp: [0, -0.15], ArrowDown: [0, 0.15] }[event.key];
    if (step) {
      event.preventDefault();
      turn(...step);
    }
  };
}
choices.forEach((button, number) => (button.onclick = () => choose(number)));
onresize = () => pick(picked);
choose(0);
