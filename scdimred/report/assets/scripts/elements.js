// Making elements and reading the page's data. The scripts are joined into one module, in the order of page.py.
// Users' text only ever becomes a text node or an attribute, never markup.
const GREY = "#d9d9d9";
const byId = (id) => document.getElementById(id);
const dataOf = (id) => JSON.parse(byId(id)?.textContent ?? "null");
const counted = (number) => number.toLocaleString("en");
const rounded = (number) => number.toLocaleString("en", { maximumSignificantDigits: 3 });

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

const element = (tag, attributes = {}, ...children) => filled(document.createElement(tag), attributes, children);
const shape = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const swatch = (color) => element("i", { class: "swatch", style: `background:${color}` });

function press(buttons, isPressed) {
  [...buttons].forEach((button, number) => button.setAttribute("aria-pressed", isPressed(number)));
}

// Reverses encoding.packed.
async function unpack(text, Type) {
  const bytes = Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new Type(await new Response(stream).arrayBuffer());
}

async function unpackPoints(text) {
  return Float32Array.from(await unpack(text, Uint16Array), (value) => value / 65535);
}

// Calls `draw` now, and whenever the element's width changes.
function drawToFit(node, draw) {
  let width = node.clientWidth;
  new ResizeObserver(() => width !== (width = node.clientWidth) && draw()).observe(node);
  draw();
}
