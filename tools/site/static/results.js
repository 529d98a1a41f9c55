// What the search page shows. Strings only ever become text nodes, so a paste cannot be markup.
import { entries, find, rank } from "./search.js";
import { explain } from "./why/answers.js";
import { guessPages } from "./why/guesses.js";
import { tables } from "./why/python.js";
import { lastException } from "./why/tracebacks.js";

const [MOST_DOCUMENTS, MOST_CAUSES, LONGEST_QUERY] = [10, 5, 300];
const KINDS = { manual: "Manual: " };
const CHANGES = { "-": "removed", "+": "added" };
const { EVIDENCE, EXAMPLE, LONGEST_QUOTE } = tables.layout;

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}

const paragraph = (...children) => element("p", {}, ...children);
const link = (href, text) => element("a", { href }, text);

function place({ file, line, code }) {
  const where = element("code", {}, `${file}, line ${line}`.slice(0, LONGEST_QUOTE));
  return [
    paragraph("The last line of your own code in the traceback is at ", where, "."),
    code && element("pre", {}, code.slice(0, LONGEST_QUOTE)),
  ];
}

function example(program) {
  const line = (text) => element("span", { className: CHANGES[text[0]] ?? "" }, `${text}\n`);
  return [
    paragraph(`${EXAMPLE}:`),
    element("pre", { className: "program" }, ...program.trimEnd().split("\n").map(line)),
  ];
}

function answerCard({ known, cause, fixes, frame }, position) {
  const page = entries("page").find(({ address }) => address.endsWith(`/${known.topic}.html`));
  return element(
    "section",
    { className: "answer" },
    element(
      "h2",
      {},
      position && "Also found: ",
      link(`causes/${known.id}.html`, known.symptom || known.id),
    ),
    paragraph(cause),
    ...(frame ? place(frame) : []),
    element("h3", {}, "The fix"),
    element(fixes.length > 1 ? "ol" : "ul", {}, ...fixes.map((fix) => element("li", {}, fix))),
    ...(known.program && !position ? example(known.program) : []),
    paragraph("Read more in ", link(page.address, page.title), "."),
    element(
      "small",
      {},
      `This cause, ${known.id}, is ${EVIDENCE[known.evidence]}. `,
      known.source && link(known.source, "See where it comes from."),
    ),
  );
}

function hit(entry, section) {
  const address = entry.address + (section ? `#${section.anchor}` : "");
  const title = (KINDS[entry.kind] ?? "") + entry.title + (section ? ` › ${section.title}` : "");
  return element("li", {}, link(address, title), paragraph(section?.summary || entry.summary));
}

function list(heading, hits) {
  return hits.length ? [element("h2", {}, heading), element("ul", { className: "hits" }, ...hits)] : [];
}

export function resultsFor(text) {
  const answers = explain(text).map(answerCard);
  if (text.trim().includes("\n") || text.length > LONGEST_QUERY || lastException(text)) {
    if (answers.length) return answers;
    const guesses = guessPages(text).map((page) => hit(page));
    return [
      paragraph("No known cause matches this. Try a few words about what you were doing."),
      ...list("These pages share words with it. They are guesses, not answers", guesses),
    ];
  }
  const causes = answers.length ? [] : rank(text, entries("cause"), { everyWord: true });
  const errors = causes.slice(0, MOST_CAUSES).map((cause) => hit(cause));
  const pages = find(text).slice(0, MOST_DOCUMENTS).map((pair) => hit(...pair));
  const found = [
    ...answers,
    ...list("Pages with these words", pages),
    ...list("Errors with these words", errors),
  ];
  return found.length ? found : [paragraph("No known cause or page matches this.")];
}
