// Sorts and filters the tables, and fills in the comparison of two runs. `render` in address.js calls these functions.

// Sorting

const originalRows = new Map(all("table[data-table]").map((table) => [table, [...table.tBodies[0].rows]]));

// Sorts a table. `order` is the text of a heading, with a minus sign in front for a descending order.
// Returns `order` if the table has that heading. Otherwise it restores the original order and returns "".
function sortTable(table, order) {
  const isDescending = order.startsWith("-");
  const headingText = isDescending ? order.slice(1) : order;
  const headings = all("thead th", table);
  const chosen = headings.find((heading) => heading.textContent === headingText);
  for (const heading of headings) heading.removeAttribute("aria-sort");

  const rows = [...originalRows.get(table)];
  if (chosen) {
    chosen.setAttribute("aria-sort", isDescending ? "descending" : "ascending");
    const column = chosen.cellIndex;
    rows.sort((first, second) => compareCells(first.cells[column], second.cells[column], isDescending));
  }

  const body = table.tBodies[0];
  const hasMoved = rows.some((row, index) => row !== body.rows[index]);
  if (hasMoved) body.append(...rows);
  return chosen ? order : "";
}

// Cells with a `data-value` are compared by that number, and other cells by their text.
function compareCells(first, second, isDescending) {
  const sign = isDescending ? -1 : 1;
  if (!("value" in first.dataset)) {
    return sign * first.textContent.localeCompare(second.textContent, "en", { numeric: true });
  }

  const firstValue = first.dataset.value;
  const secondValue = second.dataset.value;
  if (firstValue && secondValue) return sign * (firstValue - secondValue);
  // An empty cell goes last in either direction.
  if (firstValue) return -1;
  if (secondValue) return 1;
  return 0;
}

// Filtering

// Hides the rows that lack one of the typed words, or that differ from a select. A select with `data-state="op"` is
// compared with each row's `data-op`. `data-has` may list several values.
function filterRows(filters) {
  const rows = all("tbody tr", filters.parentElement);
  const words = filters.querySelector("input").value.toLowerCase().split(/\s+/);
  const activeSelects = all("select", filters).filter((select) => select.value);

  for (const row of rows) {
    const text = `${row.cells[0].textContent} ${row.dataset.op ?? ""}`.toLowerCase();
    const hasWords = words.every((word) => text.includes(word));
    const matchesSelects = activeSelects.every(({ dataset: { state }, value }) =>
      state === "has" ? row.dataset.has.split(" ").includes(value) : row.dataset[state] === value,
    );
    row.hidden = !(hasWords && matchesSelects);
  }

  const shownCount = rows.filter((row) => !row.hidden).length;
  filters.querySelector("output").textContent = `${shownCount} of ${rows.length} ${filters.dataset.noun}`;
}

// Comparing two runs

const CLASS_OF_VERDICT = { SLOWER: "loss", FAILS: "loss", faster: "win", fixed: "win" };

// Shows the report on the two chosen runs. Nothing is computed here: `HistorySection.comparisons` stored the reports
// in the page, with each string replaced by its index in `texts`.
function showComparison(comparison) {
  comparison.parsed ??= JSON.parse(comparison.querySelector(".reports").textContent);
  const { texts, reports } = comparison.parsed;
  const textsAt = (indices) => indices.map((index) => texts[index]);

  // Both selects list the runs from oldest to newest.
  const selects = all("select", comparison);
  const [older, newer] = [...selects].sort((first, second) => first.selectedIndex - second.selectedIndex);
  const report = reports[`${older.value} ${newer.value}`];

  let remarks;
  if (report) {
    // A report ends with its conclusion, and the page starts with it.
    remarks = textsAt(report.remarks).reverse();
    if (older !== selects[0]) remarks.push("The earlier of the two is taken as the old run.");
  } else if (older.value === newer.value) {
    remarks = ["Choose two different runs."];
  } else {
    remarks = ["These two runs are too old for the page to hold their comparison. Run tkernels compare on their files."];
  }
  comparison.querySelector(".remarks").replaceChildren(...remarks.map((remark) => makeElement("li", {}, remark)));

  const [headings = [], ...lines] = (report?.table ?? []).map(textsAt);
  fillComparisonTable(comparison.querySelector("table"), headings, lines);
}

function fillComparisonTable(table, headings, lines) {
  // The first two columns and the last one hold text.
  const classOfColumn = (column) => (column > 1 && column < headings.length - 1 ? "number" : "unbroken");

  function makeHeading(text, column) {
    return makeElement("th", { scope: "col", className: classOfColumn(column) }, text);
  }

  function makeCell(text, column) {
    if (column === 0) return makeElement("th", { scope: "row" }, text);
    return makeElement("td", { className: classOfColumn(column) }, text.replace(/ us$/, " µs"));
  }

  function makeRow(line) {
    const verdict = line.at(-1);
    return makeElement("tr", { className: CLASS_OF_VERDICT[verdict] ?? "" }, ...line.map(makeCell));
  }

  const head = makeElement("thead", {}, makeElement("tr", {}, ...headings.map(makeHeading)));
  const body = makeElement("tbody", {}, ...lines.map(makeRow));
  table.replaceChildren(head, body);
  table.parentElement.hidden = lines.length === 0;
}

function makeElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}
