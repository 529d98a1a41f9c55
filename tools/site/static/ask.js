// The search boxes. What is typed reaches the search page through the tab's own storage, never
// through an address, which the server and the browser's history would keep.
const KEY = "torchbook-question";
const results = document.getElementById("results");
const mainBox = document.getElementById("ask");
let [answered, hasFailed] = ["", false];

function offerRetry(error) {
  const button = Object.assign(document.createElement("button"), { textContent: "Try again" });
  button.addEventListener("click", () => ask(mainBox.form));
  results.replaceChildren(`The search could not run: ${error.message}. `, button);
}

async function answer(text) {
  mainBox.value = text;
  answered = mainBox.value;
  results.ariaBusy = "true";
  results.textContent = "Looking it up…";
  try {
    if (hasFailed) {
      // A browser remembers a module that failed for as long as the page lives. The request
      // comes first, as a reload without a network would replace the page with an error.
      await fetch(location.pathname, { method: "HEAD", cache: "no-store" });
      return location.reload();
    }
    const { resultsFor } = await import("./results.js");
    results.replaceChildren(...resultsFor(text));
  } catch (error) {
    hasFailed = true;
    offerRetry(error);
  }
  results.ariaBusy = "false";
}

function ask(form) {
  const text = form.querySelector("textarea").value;
  if (!text.trim()) return;
  form.reset(); // or the next paste would be joined to this text, after Back too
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

// A paste replaces a text that has had its answer, unless the reader has selected a part of it.
mainBox?.addEventListener("paste", () => {
  const hasSelection = mainBox.selectionStart < mainBox.selectionEnd;
  if (answered && mainBox.value.includes(answered.trim()) && !hasSelection) mainBox.select();
});

// On a phone the theme keeps its box in the closed menu.
const shortcut = Object.assign(document.createElement("a"), {
  className: "search-shortcut",
  href: document.querySelector("form[role=search]").action,
  ariaLabel: "Search, or paste an error",
});
document.querySelector(".mobile-header .header-right").prepend(shortcut);

if (results && sessionStorage.getItem(KEY)) answer(sessionStorage.getItem(KEY));
else if (results) mainBox.focus();
