// Sorts a table by the column whose header is pressed.

const collator = new Intl.Collator(undefined, { numeric: true });

/** @param {HTMLTableElement} table */
export function makeSortable(table) {
  const headers = [...table.rows[0].cells];
  const body = table.tBodies[0];
  headers.forEach((header, column) => {
    header.addEventListener("click", () => {
      const isNumber = header.classList.contains("number");
      const descends = header.ariaSort ? header.ariaSort === "ascending" : isNumber;
      headers.forEach((other) => other.removeAttribute("aria-sort"));
      header.ariaSort = descends ? "descending" : "ascending";
      const rows = [...body.rows].sort((first, second) => {
        const [a, b] = [first.cells[column], second.cells[column]];
        const order = isNumber
          ? Number(a.dataset.value) - Number(b.dataset.value)
          : collator.compare(a.textContent ?? "", b.textContent ?? "");
        return descends ? -order : order;
      });
      body.append(...rows);
    });
  });
}
