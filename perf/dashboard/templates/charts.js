// Draws the charts in the page's theme.

const cssValue = (name) => getComputedStyle(document.body).getPropertyValue(name);

function themed(layout) {
  const axis = (own) => ({
    gridcolor: cssValue("--rule"), zeroline: false, automargin: true, fixedrange: true,
    minorloglabels: "complete", ticklabelstandoff: 4,
    ...own, title: { ...own.title, standoff: 8, font: { size: 12 } },
  });
  return {
    showlegend: true,
    ...layout,
    font: { family: cssValue("font-family"), size: 12, color: cssValue("--muted") },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    margin: { l: 8, r: 16, t: 8, b: 8 },
    legend: { orientation: "h", x: 0, y: 1.02, yanchor: "bottom" },
    hovermode: "closest",
    xaxis: axis(layout.xaxis),
    yaxis: axis(layout.yaxis),
  };
}

// Plotly cannot size a hidden chart, so each is drawn when it first has a width, and again when that changes.
const figures = new Map(all(".chart").map((chart) => [chart, chart.querySelector("script").textContent]));
function draw(chart) {
  if (!chart.clientWidth || chart.closest("details:not([open])")) return;
  const withColours = (key, value) => (key === "color" && value.startsWith("--") ? cssValue(value) : value);
  const { data, layout } = JSON.parse(figures.get(chart), withColours);
  const size = { width: chart.clientWidth, height: chart.clientHeight };
  Plotly.react(chart, data, { ...themed(layout), ...size }, { displayModeBar: false });
}
const resizes = new ResizeObserver((entries) => entries.forEach((entry) => draw(entry.target)));
figures.forEach((_, chart) => resizes.observe(chart));
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => all(".chart").forEach(draw));
for (const details of all("details")) details.addEventListener("toggle", () => all(".chart", details).forEach(draw));
