// Sorting, filtering and opening the rows. A plot is drawn only when it is first seen.
"use strict";

function setUpSection(section, numbers) {
  const table = section.querySelector("table.problems");
  if (!table) return;
  const bodies = [...table.tBodies];
  const headers = [...table.tHead.rows[0].cells];
  const filter = section.querySelector("input");

  function setOpen(body, open) {
    body.classList.toggle("open", open);
    body.querySelector(".name").setAttribute("aria-expanded", open);
    body.rows[1].hidden = !open;
    if (!open) return;
    for (const element of body.querySelectorAll(".plot")) draw(element, numbers.problems[body.dataset.problem]);
  }

  function applyFilter() {
    const words = filter.value.toLowerCase().split(/\s+/);
    for (const body of bodies) {
      const cells = body.rows[0].cells;
      const text = `${cells[0].textContent} ${cells[cells.length - 1].textContent}`.toLowerCase();
      body.hidden = !words.every((word) => text.includes(word));
    }
  }

  function reveal(problem) {
    filter.value = "";
    applyFilter();
    setOpen(bodies[problem], true);
    bodies[problem].scrollIntoView();
  }

  function sortBy(header) {
    const isFigure = header.classList.contains("figure");
    const before = header.getAttribute("aria-sort");
    const descending = before ? before === "ascending" : isFigure;
    const compare = isFigure ? (a, b) => a - b : new Intl.Collator("en", { numeric: true }).compare;
    const key = (body) => body.rows[0].cells[header.cellIndex].dataset.key;
    for (const other of headers) other.removeAttribute("aria-sort");
    header.setAttribute("aria-sort", descending ? "descending" : "ascending");
    table.append(...[...bodies].sort((a, b) => compare(key(a), key(b)) * (descending ? -1 : 1)));
  }

  for (const header of headers) header.addEventListener("click", () => sortBy(header));
  for (const body of bodies) {
    body.rows[0].addEventListener("click", () => setOpen(body, body.rows[1].hidden));
  }
  filter.addEventListener("input", applyFilter);
  sortBy(headers.find((header) => header.textContent === "saved"));

  new IntersectionObserver((changes, observer) => {
    if (!changes.some((change) => change.isIntersecting)) return;
    observer.disconnect();
    for (const element of section.querySelectorAll(":scope > .pair .plot")) {
      draw(element, numbers);
      element.on("plotly_click", ({ points }) => reveal(points[0].customdata));
    }
  }).observe(section);
}

JSON.parse(document.getElementById("numbers").textContent).forEach((numbers, index) => {
  setUpSection(document.getElementById(`section-${index}`), numbers);
});
