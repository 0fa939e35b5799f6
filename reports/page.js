const number = text => text === "inf" ? Infinity : Number(text.replace(/,|[x%]$/g, "") || NaN);
const valueOf = cell => cell.dataset.value ?? cell.textContent;
const resets = new Map();

function setUpTable(section, body) {
  const heads = [...section.querySelectorAll("th")], rows = [...body.rows];
  const controls = [...section.querySelectorAll("[name]")];
  const state = history.state?.[section.id] ?? {};
  const names = new Set(rows.flatMap(row => [row.dataset.op, row.dataset.dtype]));
  const words = row => [...row.cells].map(cell => cell.textContent).join(" ").toLowerCase();
  // A whole name means that op or dtype alone: float16 is not bfloat16.
  const has = (row, word) =>
    names.has(word) ? [row.dataset.op, row.dataset.dtype].includes(word) : words(row).includes(word);

  function filter() {
    const wanted = (state.search ?? "").toLowerCase().split(/\s+/).filter(Boolean);
    for (const row of rows) {
      const picked = ["op", "dtype"].every(name => !state[name] || row.dataset[name] === state[name]);
      row.hidden = !(picked && wanted.every(word => has(row, word)));
    }
    for (const control of controls) control.value = state[control.name] ?? "";
    const count = section.querySelector("output");
    if (count) count.textContent = `${rows.filter(row => !row.hidden).length} of ${rows.length} rows`;
  }

  function sort() {
    heads.forEach(head => head.removeAttribute("aria-sort"));
    heads[state.column].setAttribute("aria-sort", state.sign > 0 ? "ascending" : "descending");
    body.append(...[...rows].sort((first, second) => {
      const [a, b] = [first, second].map(row => valueOf(row.cells[state.column]));
      const textual = isNaN(number(a)) - isNaN(number(b));
      return textual || state.sign * (number(a) - number(b) || a.localeCompare(b, "en", {numeric: true}));
    }));
  }

  function change(changes, apply) {
    Object.assign(state, changes);
    history.replaceState({...history.state, [section.id]: state}, "");
    apply();
  }

  function download() {
    const inert = text => /^\s*[=+\-@\t\r]/.test(text) && isNaN(Number(text)) ? `'${text}` : text;
    const line = cells => [...cells].map(cell => `"${inert(valueOf(cell)).replaceAll('"', '""')}"`);
    const lines = [heads, ...[...body.rows].filter(row => !row.hidden).map(row => row.cells)].map(line);
    const href = URL.createObjectURL(new Blob([lines.join("\n") + "\n"], {type: "text/csv"}));
    const name = section.querySelector("h2").textContent.toLowerCase().replace(/\W+/g, "_");
    Object.assign(document.createElement("a"), {href, download: `${name.slice(0, 60)}.csv`}).click();
  }

  for (const control of controls) {
    control.addEventListener("input", () => change({[control.name]: control.value}, filter));
  }
  heads.forEach((head, column) => {
    const click = () => change({column, sign: state.column === column ? -state.sign : 1}, sort);
    head.addEventListener("click", click);
    head.addEventListener("keydown", event => event.key === "Enter" && click());
  });
  section.querySelector("button")?.addEventListener("click", download);
  resets.set(body, () => change({op: "", dtype: "", search: ""}, filter));
  filter();
  if (state.sign) sort();
}

function setUpPlot(plot) {
  const image = plot.querySelector("img"), spots = JSON.parse(plot.querySelector("script").textContent);
  const tell = event => {
    const away = ([x, y]) => Math.hypot(x * image.width - event.offsetX, y * image.height - event.offsetY);
    const nearest = spots.reduce((a, b) => away(a) <= away(b) ? a : b);
    image.title = away(nearest) < 12 ? nearest[2] : "";
    if (image.title) plot.nextElementSibling.textContent = image.title;
  };
  if (spots.length) for (const name of ["pointermove", "pointerdown"]) image.addEventListener(name, tell);
}

function reveal() {
  const target = document.getElementById(location.hash.slice(1));
  if (target?.hidden) resets.get(target.parentElement)();
  if (target?.tagName === "DETAILS") target.open = true;
  target?.scrollIntoView();
}

for (const body of document.querySelectorAll("tbody")) setUpTable(body.closest("section"), body);
document.querySelectorAll(".plot").forEach(setUpPlot);
// A link within the page starts an entry of the history, which takes the tables' state along.
let carried = null;
document.addEventListener("click", () => { carried = history.state; }, true);
addEventListener("hashchange", () => {
  if (!history.state) history.replaceState(carried, "");
  reveal();
});
reveal();
