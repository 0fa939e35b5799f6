// Makes the page's tables sortable, filterable and downloadable, and names a plot's points on hover.

const HOVER_RADIUS_PX = 12;
// For each table body, a function that clears its filters.
const filterResets = new Map();

// Return the number in a cell such as "1,200", "93%" or "1.25x", or NaN if there is none.
function parseNumber(text) {
  return text === "inf" ? Infinity : Number(text.replace(/,|[x%]$/g, "") || NaN);
}

// Return a cell's unrounded value if it has one, or else its text.
function cellValue(cell) {
  return cell.dataset.value ?? cell.textContent;
}

// Return a cell as a CSV field, with a quote before text that a spreadsheet would run as a formula.
function csvField(cell) {
  const text = cellValue(cell);
  const isFormula = /^\s*[=+\-@\t\r]/.test(text) && isNaN(Number(text));
  return `"${isFormula ? "'" : ""}${text.replaceAll('"', '""')}"`;
}

function setUpTable(section, body) {
  const headers = [...section.querySelectorAll("th")];
  const rows = [...body.rows];
  const controls = [...section.querySelectorAll("[name]")];
  // The filters and the sort order are kept in the browser's history, so that Back restores them.
  const state = history.state?.[section.id] ?? {};
  const opsAndDtypes = new Set(rows.flatMap(row => [row.dataset.op, row.dataset.dtype]));

  // The full name of an op or dtype must match exactly, so that "float16" leaves out bfloat16.
  function matches(row, word) {
    if (opsAndDtypes.has(word)) return [row.dataset.op, row.dataset.dtype].includes(word);
    return [...row.cells].some(cell => cell.textContent.toLowerCase().includes(word));
  }

  function filter() {
    const words = (state.search ?? "").toLowerCase().split(/\s+/).filter(Boolean);
    for (const row of rows) {
      const selected = ["op", "dtype"].every(name => !state[name] || row.dataset[name] === state[name]);
      row.hidden = !(selected && words.every(word => matches(row, word)));
    }
    for (const control of controls) control.value = state[control.name] ?? "";
    const counter = section.querySelector("output");
    if (counter) counter.textContent = `${rows.filter(row => !row.hidden).length} of ${rows.length} rows`;
  }

  // Numbers come before text in either direction.
  function compareRows(first, second) {
    const [a, b] = [first, second].map(row => cellValue(row.cells[state.column]));
    const textLast = isNaN(parseNumber(a)) - isNaN(parseNumber(b));
    if (textLast) return textLast;
    return state.sign * (parseNumber(a) - parseNumber(b) || a.localeCompare(b, "en", {numeric: true}));
  }

  function sort() {
    headers.forEach(header => header.removeAttribute("aria-sort"));
    headers[state.column].setAttribute("aria-sort", state.sign > 0 ? "ascending" : "descending");
    body.append(...[...rows].sort(compareRows));
  }

  function updateState(changes, redraw) {
    Object.assign(state, changes);
    history.replaceState({...history.state, [section.id]: state}, "");
    redraw();
  }

  function downloadShownRows() {
    const shown = [...body.rows].filter(row => !row.hidden).map(row => [...row.cells]);
    const lines = [headers, ...shown].map(cells => cells.map(csvField).join(","));
    const href = URL.createObjectURL(new Blob([lines.join("\n") + "\n"], {type: "text/csv"}));
    const name = section.querySelector("h2").textContent.toLowerCase().replace(/\W+/g, "_");
    Object.assign(document.createElement("a"), {href, download: `${name.slice(0, 60)}.csv`}).click();
  }

  for (const control of controls) {
    control.addEventListener("input", () => updateState({[control.name]: control.value}, filter));
  }
  headers.forEach((header, column) => {
    const sortByColumn = () => updateState({column, sign: state.column === column ? -state.sign : 1}, sort);
    header.addEventListener("click", sortByColumn);
    header.addEventListener("keydown", event => {
      if (event.key === "Enter") sortByColumn();
    });
  });
  section.querySelector("button")?.addEventListener("click", downloadShownRows);
  filterResets.set(body, () => updateState({op: "", dtype: "", search: ""}, filter));
  filter();
  if (state.sign) sort();
}

// Show the text of the point under the pointer, as a tooltip and in the line below the plot.
function setUpPlot(plot) {
  const image = plot.querySelector("img");
  const points = JSON.parse(plot.querySelector("script").textContent);
  if (!points.length) return;

  function showNearestPoint(event) {
    const distance = ([x, y]) => Math.hypot(x * image.width - event.offsetX, y * image.height - event.offsetY);
    const nearest = points.reduce((a, b) => distance(a) <= distance(b) ? a : b);
    const [, , text] = nearest;
    image.title = distance(nearest) < HOVER_RADIUS_PX ? text : "";
    if (image.title) plot.nextElementSibling.textContent = image.title;
  }

  image.addEventListener("pointermove", showNearestPoint);
  image.addEventListener("pointerdown", showNearestPoint);
}

// Scroll to the row or finding that the URL names, clearing filters or opening it as needed.
function revealTarget() {
  const target = document.getElementById(location.hash.slice(1));
  if (target?.hidden) filterResets.get(target.parentElement)();
  if (target?.tagName === "DETAILS") target.open = true;
  target?.scrollIntoView();
}

for (const body of document.querySelectorAll("tbody")) setUpTable(body.closest("section"), body);
document.querySelectorAll(".plot").forEach(setUpPlot);

// A link within the page starts a new history entry, so copy the tables' state into that entry.
let stateBeforeClick = null;
document.addEventListener("click", () => { stateBeforeClick = history.state; }, true);
addEventListener("hashchange", () => {
  if (!history.state) history.replaceState(stateBeforeClick, "");
  revealTarget();
});
revealTarget();
