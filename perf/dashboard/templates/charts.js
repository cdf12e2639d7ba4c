// Draws the charts in the page's theme. Each `.chart` element holds the Plotly JSON that `charts.py` made for it.

const chartJson = new Map();

const cssValue = (name) => getComputedStyle(document.body).getPropertyValue(name);

// A reviver for `JSON.parse`. It replaces a colour that names a CSS variable with the current theme's value.
function resolveColour(key, value) {
  const isVariable = key === "color" && value.startsWith("--");
  return isVariable ? cssValue(value) : value;
}

function themedAxis(axis) {
  return {
    gridcolor: cssValue("--rule"),
    zeroline: false,
    automargin: true,
    fixedrange: true,
    minorloglabels: "complete",
    ticklabelstandoff: 4,
    ...axis,
    title: { ...axis.title, standoff: 8, font: { size: 12 } },
  };
}

function themedLayout(layout) {
  return {
    showlegend: true,
    ...layout,
    font: { family: cssValue("font-family"), size: 12, color: cssValue("--muted") },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    margin: { l: 8, r: 16, t: 8, b: 8 },
    legend: { orientation: "h", x: 0, y: 1.02, yanchor: "bottom" },
    hovermode: "closest",
    xaxis: themedAxis(layout.xaxis),
    yaxis: themedAxis(layout.yaxis),
  };
}

function drawChart(chart) {
  const isHidden = !chart.clientWidth || chart.closest("details:not([open])");
  if (isHidden) return;

  const { data, layout } = JSON.parse(chartJson.get(chart), resolveColour);
  const size = { width: chart.clientWidth, height: chart.clientHeight };
  Plotly.react(chart, data, { ...themedLayout(layout), ...size }, { displayModeBar: false });
}

// Plotly cannot size a hidden chart. So a chart is drawn when it first has a size, and again when the size changes.
const resizeObserver = new ResizeObserver((entries) => {
  for (const entry of entries) drawChart(entry.target);
});

function watchCharts(root) {
  for (const chart of all(".chart", root)) {
    chartJson.set(chart, chart.querySelector("script").textContent);
    resizeObserver.observe(chart);
  }
}
watchCharts(document);

document.addEventListener("toggle", ({ target }) => all(".chart", target).forEach(drawChart), true);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => all(".chart").forEach(drawChart));
