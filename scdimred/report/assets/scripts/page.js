// Starts the page.
const MOST_OPEN_ROWS = 30;

// A long table starts with its first rows and those that need attention. On paper it is whole.
function foldLongTables() {
  for (const table of document.querySelectorAll("table:not(.whole)")) {
    const count = table.tBodies[0]?.rows.length;
    if (!(count > MOST_OPEN_ROWS)) continue;
    const button = element("button", { type: "button", class: "more" });
    button.onclick = () => (button.textContent = table.classList.toggle("folded") ? `Show all ${count} rows` : "Show fewer rows");
    table.parentNode.after(button);
    button.onclick();
  }
}

// The text stays selected, so that it can be copied by hand where the browser withholds the clipboard.
async function copy(button) {
  const source = byId(button.dataset.copy);
  getSelection().selectAllChildren(source);
  await navigator.clipboard.writeText(source.textContent.trim());
  button.textContent = "Copied";
}

foldLongTables();
for (const button of document.querySelectorAll(".copy")) button.onclick = () => copy(button);
addEventListener("beforeprint", () => document.querySelectorAll("details").forEach((each) => (each.open = true)));
for (const figure of document.querySelectorAll(".chart")) {
  const chart = JSON.parse(figure.dataset.chart);
  const draw = () => drawChart(figure, chart, Math.max(figure.clientWidth, 140));
  drawToFit(figure, draw);
  addEventListener("beforeprint", () => drawChart(figure, chart, figure.closest(".charts") ? 240 : 400));
  addEventListener("afterprint", draw);
}
if (byId("explorer")) await Explorer.load(dataOf("picture-data"), dataOf("gene-data"));
if (byId("integration")) await showIntegration(dataOf("integration-data"));
document.body.dataset.ready = true;
