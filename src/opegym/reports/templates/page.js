// The page reads the same without this script. It adds highlighting and sorting.
"use strict";

// Pointing at an estimator highlights it in every figure and table. A click keeps it so, until the next.
const marks = [...document.querySelectorAll("[data-estimator]")];
const pinned = new Set();
let pointed = [];

function estimatorsOf(element) {
  return element.closest("[data-estimator]")?.dataset.estimator.split(" ") ?? [];
}

function highlight() {
  const chosen = new Set([...pinned, ...pointed]);
  for (const mark of marks) {
    mark.classList.toggle("chosen", estimatorsOf(mark).some((name) => chosen.has(name)));
  }
  for (const figure of document.querySelectorAll("svg")) {
    figure.classList.toggle("focused", figure.querySelector(".chosen") !== null);
  }
}

document.addEventListener("pointerover", (event) => {
  const names = event.pointerType === "touch" ? [] : estimatorsOf(event.target);
  if (names.join() !== pointed.join()) {
    pointed = names;
    highlight();
  }
});

document.addEventListener("click", (event) => {
  const names = estimatorsOf(event.target);
  const release = names.every((name) => pinned.has(name));
  for (const name of names) {
    release ? pinned.delete(name) : pinned.add(name);
  }
  highlight();
});

document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") {
    pinned.clear();
    highlight();
  }
});

// A click on a heading sorts each section of its table by that column. Cells without a value come last.
function sortBy(heading) {
  const table = heading.closest("table");
  const column = heading.cellIndex;
  const direction = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  table.querySelector("[aria-sort]")?.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", direction > 0 ? "ascending" : "descending");

  for (const body of table.tBodies) {
    const rows = [...body.rows].filter((row) => !row.classList.contains("section"));
    const values = new Map(rows.map((row) => [row, numberIn(row.cells[column])]));
    const isNumeric = [...values.values()].some((value) => !Number.isNaN(value));
    const textOf = (row) => row.cells[column].textContent;
    rows.sort((a, b) => {
      if (!isNumeric) return direction * textOf(a).localeCompare(textOf(b));
      const missing = Number.isNaN(values.get(a)) - Number.isNaN(values.get(b));
      return missing || direction * (values.get(a) - values.get(b)) || 0;
    });
    body.append(...rows);
  }
}

function numberIn(cell) {
  return Number(cell.dataset.sort ?? (cell.textContent.replaceAll(",", "").trim() || NaN));
}

for (const heading of document.querySelectorAll("table.sortable thead tr:last-child th")) {
  heading.tabIndex = 0;
  heading.addEventListener("click", () => sortBy(heading));
  heading.addEventListener("keydown", (event) => event.key === "Enter" && sortBy(heading));
}

for (const hint of document.querySelectorAll(".with-script")) {
  hint.hidden = false;
}
