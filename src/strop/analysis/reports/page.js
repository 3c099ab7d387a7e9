const NOT_FINITE = { inf: Number.MAX_VALUE, "-inf": -Number.MAX_VALUE, nan: -Number.MAX_VALUE };
const byText = new Intl.Collator(undefined, { numeric: true }).compare;

function key(cell) {
  const value = cell.dataset.value;
  return value === undefined ? cell.textContent : (NOT_FINITE[value] ?? Number(value));
}

for (const box of document.querySelectorAll(".table")) {
  const body = box.querySelector("tbody");
  const rows = [...body.rows];
  const headings = [...box.querySelectorAll("th")];

  headings.forEach((heading, column) => {
    heading.addEventListener("click", () => {
      const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
      headings.forEach((other) => other.removeAttribute("aria-sort"));
      heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
      const keyed = rows.map((row) => [key(row.cells[column]), row]);
      keyed.sort(([a], [b]) => sign * (typeof a === "string" ? byText(a, b) : a - b));
      body.replaceChildren(...keyed.map(([, row]) => row));
    });
  });

  box.querySelector("input")?.addEventListener("input", (event) => {
    const wanted = event.target.value.toLowerCase();
    rows.forEach((row) => (row.hidden = !row.textContent.toLowerCase().includes(wanted)));
  });
}
