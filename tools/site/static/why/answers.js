// An answer is {known, cause, fixes, frame}.
import { bestMatches, isWeak } from "./matches.js";
import { Paste, plain } from "./paste.js";
import { move, oneLine, sorted, strip, tables } from "./python.js";
import { lastOwnFrame, tracebackAbove } from "./tracebacks.js";

function said({ pattern, says }, message) {
  const readings = ["", " "].map((joint) => pattern.search(message.replaceAll("\n", joint)));
  const sentence = (found) => {
    const groups = { _0: found[0], ...found.groups };
    return oneLine(says.map(([words, group]) => words + (groups[`_${group}`] ?? "")).join(""));
  };
  const sentences = [...new Set(readings.filter(Boolean).map(sentence))];
  return sentences.length === 1 ? sentences[0] : "";
}

function fixesFor(situations) {
  return situations.map(({ when, fix }) => oneLine(when, fix));
}

function answer(match, paste) {
  const known = match.cause;
  const { start, end } = paste.lineAt(match.start);
  const message = plain(paste.text.slice(start, move(paste.text, end, tables.answers.MESSAGE)));
  const traceback = tracebackAbove(paste.text, end);
  const meaning = (isWeak(match) && known.meaning_if_weak) || known.meaning;
  const detail = known.details.map((one) => said(one, message)).find(Boolean) ?? "";
  const lacksSign = ({ sign }) => [!sign?.search(`${traceback}\n${message}`)];
  const fixes = fixesFor(sorted(known.situations, lacksSign));
  return { known, cause: oneLine(meaning, detail), fixes, frame: lastOwnFrame(traceback) };
}

/** The cause with this id, or else what the book knows about the errors in a text, best first. */
export function explain(text) {
  const id = text.length < 100 && strip(text);
  const known = tables.causes.find((cause) => cause.id === id);
  if (known) {
    return [{ known, cause: oneLine(known.meaning), fixes: fixesFor(known.situations), frame: null }];
  }
  const paste = new Paste(text);
  return bestMatches(paste).map((match) => answer(match, paste));
}
