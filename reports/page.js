// Makes the page's tables sortable, filterable and downloadable, and names a plot's points on hover.

const HOVER_RADIUS_PX = 12;
const SEVERITIES = ["critical", "major", "minor", "info"];
// For each table body, a function that clears its filters.
const filterResets = new Map();
// For each table, a function that shows it as the browser's current history entry has it.
const restorers = [];

// Return the number in a cell such as "1,200", "93%" or "1.25x", the rank of a severity, or else NaN.
function parseNumber(text) {
  if (SEVERITIES.includes(text)) return SEVERITIES.indexOf(text);
  return text === "inf" ? Infinity : Number(text.replace(/,|[x%]$/g, "") || NaN);
}

// Return a cell's unrounded value if it has one, or else its text.
function cellValue(cell) {
  return cell.dataset.value ?? cell.textContent;
}

// Return a CSV field. A number stays bare, and text that would run as a formula gets a quote first.
function csvField(text) {
  if (/^(-?(\d+\.?\d*(e[+-]\d+)?|inf))?$/.test(text)) return text;
  const isFormula = /^\s*[=+\-@\t\r]/.test(text);
  return `"${isFormula ? "'" : ""}${text.replaceAll('"', '""')}"`;
}

// Return the names of the columns that a header has in a download.
function columnNames(header) {
  const parts = (header.dataset.parts ?? "").split("\t");
  return parts.map(part => `${header.dataset.value} ${part}`.trim());
}

// Return a cell's values in a download, one for each of its header's column names.
function cellFields(cell, header) {
  if (header.dataset.parts === undefined) return [cellValue(cell)];
  return cell.dataset.parts?.split("\t") ?? columnNames(header).map(() => "");
}

// Return all the ops or dtypes that a row is about, even those that its cells abbreviate.
function namesOf(row, kind) {
  return row.dataset[kind]?.split("\t") ?? [];
}

function setUpTable(section, body) {
  const headers = [...section.querySelectorAll("th")];
  const rows = [...body.rows];
  const controls = [...section.querySelectorAll("[name]")];
  // The filters and the sort order are kept in the browser's history, so that Back restores them.
  // `sign` is 1 to sort `column` upwards, and -1 to sort it downwards.
  let state = {};
  const lowerNames = row => ["op", "dtype"].flatMap(kind => namesOf(row, kind)).map(name => name.toLowerCase());
  const opsAndDtypes = new Set(rows.flatMap(lowerNames));
  // On a phone each row is a card, whose cells carry their own headings.
  for (const row of rows) {
    [...row.cells].forEach((cell, column) => { cell.dataset.label = headers[column].textContent; });
  }

  // The full name of an op or dtype must match exactly, so that "float16" leaves out bfloat16.
  function matches(row, word) {
    if (opsAndDtypes.has(word)) return lowerNames(row).includes(word);
    const texts = [...lowerNames(row), ...[...row.cells].map(cell => cell.textContent.toLowerCase())];
    return texts.some(text => text.includes(word));
  }

  function filter() {
    const words = (state.search ?? "").toLowerCase().split(/\s+/).filter(Boolean);
    for (const row of rows) {
      const selected = ["op", "dtype"].every(kind => !state[kind] || namesOf(row, kind).includes(state[kind]));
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
    const wasSorted = headers.some(header => header.hasAttribute("aria-sort"));
    headers.forEach(header => header.removeAttribute("aria-sort"));
    if (state.sign) {
      headers[state.column].setAttribute("aria-sort", state.sign > 0 ? "ascending" : "descending");
      body.append(...[...rows].sort(compareRows));
    } else if (wasSorted) {
      body.append(...rows);
    }
  }

  // A report that was written again may lack the op or the column that the entry names.
  function restore() {
    state = {...history.state?.[section.id]};
    for (const kind of ["op", "dtype"]) {
      if (!rows.some(row => namesOf(row, kind).includes(state[kind]))) delete state[kind];
    }
    if (!controls.length) delete state.search;
    if (!headers[state.column]) delete state.sign;
    filter();
    sort();
  }

  function updateState(changes, redraw) {
    Object.assign(state, changes);
    history.replaceState({...history.state, [section.id]: state}, "");
    redraw();
  }

  function downloadShownRows() {
    const shown = [...body.rows].filter(row => !row.hidden);
    const values = shown.map(row => [...row.cells].flatMap((cell, column) => cellFields(cell, headers[column])));
    const lines = [headers.flatMap(columnNames), ...values].map(fields => fields.map(csvField).join(","));
    const href = URL.createObjectURL(new Blob([lines.join("\n") + "\n"], {type: "text/csv"}));
    const name = section.querySelector("h2").textContent.toLowerCase().replace(/\W+/g, "_");
    Object.assign(document.createElement("a"), {href, download: `${name.slice(0, 60)}.csv`}).click();
  }

  for (const control of controls) {
    control.addEventListener("input", () => updateState({[control.name]: control.value}, filter));
  }
  headers.forEach((header, column) => {
    const sortByColumn = () => updateState({column, sign: state.column === column && state.sign ? -state.sign : 1}, sort);
    header.addEventListener("click", sortByColumn);
    header.addEventListener("keydown", event => {
      if (event.key === "Enter") sortByColumn();
    });
  });
  section.querySelector("button")?.addEventListener("click", downloadShownRows);
  filterResets.set(body, () => updateState({op: "", dtype: "", search: ""}, filter));
  restorers.push(restore);
  restore();
}

// Show the text of the point under the pointer, as a tooltip and in the line below the plot.
function setUpPlot(plot) {
  const image = plot.querySelector("img");
  const narrow = plot.querySelector("source");
  const widePoints = JSON.parse(plot.querySelector("script").textContent);
  const narrowPoints = JSON.parse(narrow?.dataset.points ?? "[]");

  function showNearestPoint(event) {
    const points = narrow && matchMedia(narrow.media).matches ? narrowPoints : widePoints;
    if (!points.length) return;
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
// Any other entry is one that Back or Forward has reached, and has a state of its own.
let stateBeforeClick = null;
document.addEventListener("click", event => {
  stateBeforeClick = event.target.closest("a[href^='#']") ? history.state : null;
}, true);
addEventListener("hashchange", () => {
  if (!history.state) history.replaceState(stateBeforeClick, "");
  stateBeforeClick = null;
  restorers.forEach(restore => restore());
  revealTarget();
});
// A browser may put old values back into the controls after this script has run.
addEventListener("pageshow", () => setTimeout(() => restorers.forEach(restore => restore())));
revealTarget();
