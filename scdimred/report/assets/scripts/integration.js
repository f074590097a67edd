// The same cells before and after batch correction.
const MOST_IN_LEGEND = 30;

async function showIntegration(data) {
  const box = byId("integration"), buttons = box.querySelectorAll("button"), order = shuffled(data.cells);
  const layouts = await Promise.all(data.layouts.map(unpackPoints));
  for (const each of data.colorings) each.codes = await unpack(each.codes, Int16Array);
  let chosen = 0;

  function draw() {
    const { names, colors, codes } = data.colorings[chosen];
    box.querySelectorAll("canvas").forEach((canvas, moment) => {
      drawDots(...cleared(canvas), layouts[moment], order, (cell) => colors[codes[cell]] ?? GREY);
    });
    const entries = names.slice(0, MOST_IN_LEGEND).map((name, code) => element("span", {}, swatch(colors[code]), name));
    const more = names.length > MOST_IN_LEGEND ? [`and ${names.length - MOST_IN_LEGEND} more`] : [];
    box.querySelector(".legend").replaceChildren(...entries, ...more);
    press(buttons, (number) => number === chosen);
  }

  buttons.forEach((button, number) => {
    button.onclick = () => {
      chosen = number;
      draw();
    };
  });
  drawToFit(box, draw);
}
