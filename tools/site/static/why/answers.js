// Puts what the rules found into words, as answers.py and guesses.py do.
import { pages } from "../search.js";
import { Facts, sorted, tables } from "./facts.js";
import { bestMatches } from "./matches.js";
import { Excerpts, Paste } from "./paste.js";

const oneLine = (...parts) => parts.join(" ").replace(/\s+/g, " ").trim();

function detail({ pattern, says }, match) {
  const readings = tables.rulebook.READINGS.detail.map((text) => pattern.search(match.value(text)));
  const sentence = (found) => says.replace(/\{(\d)\}/g, (_, n) => found.groups?.[`_${n}`] ?? found[0]);
  const sentences = [...new Set(readings.filter(Boolean).map((found) => oneLine(sentence(found))))];
  return sentences.length === 1 ? sentences[0] : "";
}

function fixes(match) {
  const judged = match.cause.situations.map(({ advice, sign, unless, only, within }) => {
    const [found, against] = [sign, unless].map((pattern) => pattern?.search(match.value(within)));
    const words = match.said(advice, found?.groups ?? {});
    return new Facts({ words, only, signed: Boolean(found), ruled_out: Boolean(against) });
  });
  const told = judged.filter((one) => one.value("told"));
  return sorted(told, (one) => [one.value("turn")]).map(({ words }) => words);
}

function answer(match) {
  const known = match.cause;
  const meaning = (match.weak && known.meaning_if_weak) || known.meaning;
  const more = match.value("finding") || known.details.map((one) => detail(one, match)).find(Boolean);
  return { known, cause: oneLine(meaning, more), fixes: fixes(match), frame: match.frame };
}

/** The cause with this id, or else what the book knows about the errors in a text, best first. */
export function explain(text) {
  const known = tables.causes.find(({ id }) => id === text.trim());
  if (known) return [{ known, cause: oneLine(known.meaning), fixes: known.fixes, frame: null }];
  return bestMatches(new Paste(text)).map(answer);
}

export function guess(words) {
  const text = Excerpts.atEndOf(words);
  const isQuestion = Boolean(text.value("question"));
  const hits = pages.rank(text.value("query"), { forgiveTypos: isQuestion });
  const fitting = hits
    .slice(0, tables.guesses.PAGES)
    .map(({ entry, weak }) => new Facts({ text, entry, weak, topic: entry.address.split(/[/.]/)[1] }))
    .filter((page) => page.value("page_fits"));
  const [best] = fitting;
  return {
    isQuestion,
    pages: fitting.map(({ entry }) => entry),
    heading: best?.value("heading") ?? "",
    check: best?.value("offers_check") ? best.entry.check : "",
    call: text.value("call"),
    frame: text.frame,
  };
}
