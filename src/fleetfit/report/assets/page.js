// The theme, printing and the copy buttons.
const themeButton = document.querySelector(".theme");
const prefersDark = matchMedia("(prefers-color-scheme: dark)");
let chosenTheme = null;
let openedToPrint = [];

function refresh() {
  const printing = document.body.classList.contains("printing");
  const theme = printing ? "light" : (chosenTheme ?? (prefersDark.matches ? "dark" : "light"));
  document.documentElement.dataset.theme = theme;
  themeButton.textContent = theme === "dark" ? "Light" : "Dark";
  themeButton.setAttribute("aria-label", `Switch to the ${themeButton.textContent.toLowerCase()} theme`);
  drawCharts();
}

function setPrinting(printing) {
  if (printing) openedToPrint = [...document.querySelectorAll("details:not([open])")];
  for (const details of openedToPrint) details.open = printing;
  document.body.classList.toggle("printing", printing);
  refresh();
}

themeButton.addEventListener("click", () => {
  chosenTheme = document.documentElement.dataset.theme === "dark" ? "light" : "dark";
  refresh();
});
prefersDark.addEventListener("change", refresh);
addEventListener("beforeprint", () => setPrinting(true));
addEventListener("afterprint", () => setPrinting(false));

let resizing;
addEventListener("resize", () => {
  clearTimeout(resizing);
  resizing = setTimeout(drawCharts, 120);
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
