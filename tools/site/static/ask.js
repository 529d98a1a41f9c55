// The search boxes. What is typed reaches the search page through the tab's own storage, never
// through an address, which the server and the browser's history would keep.
const KEY = "torchbook-question";
const results = document.getElementById("results");
const mainBox = document.getElementById("ask");

async function answer(text) {
  mainBox.value = text;
  results.ariaBusy = "true";
  results.textContent = "Looking it up…";
  try {
    const { resultsFor } = await import("./results.js");
    results.replaceChildren(...resultsFor(text));
  } catch (error) {
    results.textContent = `The search could not run: ${error.message}`;
  }
  results.ariaBusy = "false";
}

function ask(form) {
  const text = form.querySelector("textarea").value;
  if (!text.trim()) return;
  try {
    sessionStorage.setItem(KEY, text);
  } catch {
    sessionStorage.setItem(KEY, text.slice(-(2 ** 20))); // the end of a log has its error
  }
  if (!results) return location.assign(form.action);
  document.getElementById("__navigation").checked = false;
  answer(text);
}

for (const form of document.querySelectorAll("form[role=search]")) {
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    ask(form);
  });
  form.addEventListener("keydown", (event) => {
    // Enter also ends the composing of a Chinese word.
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    ask(form);
  });
  form.addEventListener("input", (event) => event.inputType === "insertFromPaste" && ask(form));
}

// On a phone the theme keeps its box in the closed menu.
const shortcut = Object.assign(document.createElement("a"), {
  className: "search-shortcut",
  href: document.querySelector("form[role=search]").action,
  ariaLabel: "Search, or paste an error",
});
document.querySelector(".mobile-header .header-right").prepend(shortcut);

if (results && sessionStorage.getItem(KEY)) answer(sessionStorage.getItem(KEY));
else if (results) mainBox.focus();
