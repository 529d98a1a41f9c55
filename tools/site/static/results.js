// What the search page shows. Strings only ever become text nodes, so a paste cannot be markup.
import { WEAK, bestSection, causes, manual, pages } from "./search.js";
import { explain, guess } from "./why/answers.js";
import { tables } from "./why/facts.js";

const [MOST_PAGES, MOST_OTHERS] = [8, 5];
const KINDS = { manual: "Manual: " };
const CHANGES = { "-": "removed", "+": "added" };
const { EXAMPLE, LONGEST_QUOTE } = tables.layout;

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}

const paragraph = (...children) => element("p", {}, ...children);
const link = (href, text) => element("a", { href }, text);

function place(frame, sentence = "The last line of your own code in the traceback is at") {
  if (!frame) return [];
  const { file, line, code } = frame;
  const where = element("code", {}, `${file}, line ${line}`.slice(0, LONGEST_QUOTE));
  return [
    paragraph(`${sentence} `, where, "."),
    ...(code ? [element("pre", {}, code.slice(0, LONGEST_QUOTE))] : []),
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
  const page = pages.entries.find(({ address }) => address.endsWith(`/${known.topic}.html`));
  return element(
    "section",
    { className: "answer" },
    element(
      "h2",
      {},
      position && "Also found: ",
      link(`causes/${known.id}.html`, known.heading),
    ),
    paragraph(cause),
    ...place(frame),
    element("h3", {}, "The fix"),
    element(fixes.length > 1 ? "ol" : "ul", {}, ...fixes.map((fix) => element("li", {}, fix))),
    ...(known.program && !position ? example(known.program) : []),
    paragraph("Read more in ", link(page.address, page.title), "."),
    element(
      "small",
      {},
      `This cause, ${known.id}, is ${known.how_known}. `,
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

function advice(check) {
  const [before, command, after] = check.split("`");
  return paragraph(before, element("code", {}, command), after);
}

export function resultsFor(text) {
  const answers = explain(text).map(answerCard);
  const guesses = guess(text);
  if (!guesses.isQuestion) {
    if (answers.length) return answers;
    const { call, frame } = guesses;
    return [
      paragraph("No known cause matches this. Try a few words about what you were doing."),
      ...(call && !frame ? [paragraph(`${call}.`)] : place(frame, `${call}:`)),
      ...list(guesses.heading, guesses.pages.map((page) => hit(page))),
    ];
  }
  const atSection = ({ entry }) => hit(entry, bestSection(text, entry));
  const ranked = pages.rank(text).slice(0, MOST_PAGES);
  const isWeak = ranked[0]?.weak ?? true;
  const withEveryWord = (index) => index.rank(text).filter(({ hasEveryWord }) => hasEveryWord);
  const others = withEveryWord(manual);
  const errors = answers.length ? [] : withEveryWord(causes);
  const check = !answers.length && guesses.check;
  const found = [
    ...answers,
    ...list(isWeak ? WEAK : "Pages on this", ranked.map(atSection)),
    ...(check ? [advice(check)] : []),
    ...list("In the manual and the recipes", others.slice(0, MOST_OTHERS).map(atSection)),
    ...list("Errors with these words", errors.slice(0, MOST_OTHERS).map(({ entry }) => hit(entry))),
  ];
  return found.length ? found : [paragraph("No known cause or page matches this.")];
}
