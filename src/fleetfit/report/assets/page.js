// The theme, the menu, tables that fit, printing and the copy buttons.
const themeButton = document.querySelector(".theme");
const menuButton = document.querySelector(".menu");
const nav = document.querySelector("nav");
let openedToPrint = [];

// Tries each class in turn until the element fits its width.
function fit(element, target, ...classes) {
  target.classList.remove(...classes);
  for (const name of classes) if (element.scrollWidth > element.clientWidth) target.classList.add(name);
}

// No column is ever hidden: a table that is too wide wraps its words, and then sets each row as a block.
function layOut() {
  fit(nav, nav.parentElement, "folded");
  for (const box of document.querySelectorAll(".scrolls")) fit(box, box, "wraps", "stacked");
  drawCharts();
}

for (const table of document.querySelectorAll("table:not(.heat)")) {
  const titles = [...table.tHead.rows[0].cells].map((cell) => cell.textContent);
  for (const cell of table.querySelectorAll("td")) cell.dataset.label = titles[cell.cellIndex];
}
for (const details of document.querySelectorAll("details")) details.addEventListener("toggle", layOut);
addEventListener("click", (event) => {
  menuButton.ariaExpanded = String(event.target === menuButton && menuButton.ariaExpanded === "false");
});

function refresh() {
  const printing = document.body.classList.contains("printing");
  const theme = printing ? "light" : screenTheme();
  document.documentElement.dataset.theme = theme;
  themeButton.textContent = theme === "dark" ? "Light" : "Dark";
  themeButton.setAttribute("aria-label", `Switch to the ${themeButton.textContent.toLowerCase()} theme`);
  layOut();
}

function setPrinting(printing) {
  if (printing) openedToPrint = [...document.querySelectorAll("details:not([open])")];
  for (const details of openedToPrint) details.open = printing;
  document.body.classList.toggle("printing", printing);
  refresh();
}

themeButton.addEventListener("click", () => {
  chosenTheme = document.documentElement.dataset.theme === "dark" ? "light" : "dark";
  try { localStorage.setItem("fleetfit-theme", chosenTheme); } catch {}
  refresh();
});
prefersDark.addEventListener("change", refresh);
addEventListener("beforeprint", () => setPrinting(true));
addEventListener("afterprint", () => setPrinting(false));

// A browser would break a command at a hyphen, in the middle of a flag.
for (const pre of document.querySelectorAll(".code pre")) {
  const word = (textContent) => Object.assign(document.createElement("span"), { textContent });
  pre.replaceChildren(...pre.textContent.split(/(\S*-\S*)/).map((text, index) => (index % 2 ? word(text) : text)));
}

let resizing;
addEventListener("resize", () => {
  clearTimeout(resizing);
  resizing = setTimeout(layOut, 120);
});

for (const button of document.querySelectorAll(".copy")) {
  button.addEventListener("click", async () => {
    const text = button.previousElementSibling;
    try {
      await navigator.clipboard.writeText(text.textContent);
      button.textContent = "Copied";
    } catch {
      getSelection().selectAllChildren(text);
      button.textContent = "Selected";
    }
    setTimeout(() => (button.textContent = "Copy"), 1500);
  });
}

refresh();
