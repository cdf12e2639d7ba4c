// Sorts, filters and fills the tables.

const unsorted = new Map(all("table[data-table]").map((table) => [table, [...table.tBodies[0].rows]]));

// `order` is a heading's text, after a minus sign for a descending order. Any other value restores the first order.
// Returns the order that the table now has.
function sortTable(table, order) {
  const sign = order.startsWith("-") ? -1 : 1;
  const headings = all("thead th", table);
  const chosen = headings.find((heading) => heading.textContent === order.replace(/^-/, ""));
  for (const heading of headings) heading.removeAttribute("aria-sort");
  chosen?.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  const compare = (first, second) => {
    if (!("value" in first.dataset)) return sign * first.textContent.localeCompare(second.textContent, "en", { numeric: true });
    const [a, b] = [first.dataset.value, second.dataset.value];
    return a && b ? sign * (a - b) : !a - !b; // An empty cell goes last either way.
  };
  const rows = [...unsorted.get(table)];
  if (chosen) rows.sort((a, b) => compare(a.cells[chosen.cellIndex], b.cells[chosen.cellIndex]));
  if (rows.some((row, at) => row !== table.tBodies[0].rows[at])) table.tBodies[0].append(...rows);
  return chosen ? order : "";
}

function filterRows(filters) {
  const rows = all("tbody tr", filters.parentElement);
  const words = filters.querySelector("input").value.toLowerCase().split(/\s+/);
  const choices = all("select", filters).filter((select) => select.value);
  for (const row of rows) {
    const text = `${row.cells[0].textContent} ${row.dataset.op}`.toLowerCase();
    row.hidden = !words.every((word) => text.includes(word)) || choices.some((select) => row.dataset[select.dataset.state] !== select.value);
  }
  filters.querySelector("output").textContent = `${rows.filter((row) => !row.hidden).length} of ${rows.length} rows`;
}

const element = (tag, properties, ...children) => {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
};

// The reports were made by the code of `tkernels compare` when the page was written.
function showComparison(comparison) {
  const { texts, reports } = (comparison.parsed ??= JSON.parse(comparison.querySelector(".reports").textContent));
  const choices = all("select", comparison);
  const [older, newer] = [...choices].sort((a, b) => a.selectedIndex - b.selectedIndex);
  const report = reports[`${older.value} ${newer.value}`];
  const spelled = (numbers) => numbers.map((number) => texts[number]);
  let remarks = ["Choose two different runs."];
  if (report) remarks = spelled(report.remarks).reverse();
  else if (older.value !== newer.value) remarks = ["These two runs are too old for the page to hold their comparison. Run tkernels compare on their files."];
  if (report && older !== choices[0]) remarks.push("The earlier of the two is taken as the old run.");
  comparison.querySelector(".remarks").replaceChildren(...remarks.map((remark) => element("li", {}, remark)));

  const [headings = [], ...lines] = (report?.table ?? []).map(spelled);
  const alignment = (column) => (column > 1 && column < headings.length - 1 ? "number" : "unbroken");
  const row = ([name, ...cells]) => {
    const className = { SLOWER: "loss", FAILS: "loss", faster: "win", fixed: "win" }[cells.at(-1)] ?? "";
    const rest = cells.map((cell, at) => element("td", { className: alignment(at + 1) }, cell.replace(/ us$/, " µs")));
    return element("tr", { className }, element("th", { scope: "row" }, name), ...rest);
  };
  const head = headings.map((heading, at) => element("th", { scope: "col", className: alignment(at) }, heading));
  const table = comparison.querySelector("table");
  table.replaceChildren(element("thead", {}, element("tr", {}, ...head)), element("tbody", {}, ...lines.map(row)));
  table.parentElement.hidden = !lines.length;
}
