// Finds a signature's words, as haystack.py and signature.py do. The build has parsed them.
// A phrase is [letters, hasDigits, allowed], and a span is {start, end, mistakes}.
import { sorted, tables } from "./facts.js";
import { withoutDigits } from "./paste.js";

const { TOLERANT_REGION, OCCURRENCES } = tables.haystack;
const { GAP, NEAR, CONTEXT } = tables.signature;

/** The least edit distance from `phrase` to a part of `window`, and where that part ends. */
function closest(phrase, window) {
  let row = Array(window.length + 1).fill(0);
  for (let i = 0; i < phrase.length; i++) {
    const above = row;
    row = [i + 1];
    for (let j = 0; j < window.length; j++) {
      row.push(Math.min(above[j] + (phrase[i] !== window[j]), above[j + 1] + 1, row[j] + 1));
    }
  }
  const least = Math.min(...row);
  return [least, row.indexOf(least)];
}

function occurrences(needle, text, isWanted = () => true) {
  const all = [];
  for (let at = -1; (at = text.indexOf(needle, at + 1)) >= 0; ) if (isWanted(at)) all.push(at);
  return all.filter((_, n) => n < OCCURRENCES || n >= all.length - OCCURRENCES);
}

function damaged([wanted, , allowed], { letters }) {
  const size = wanted.length;
  const cut = (piece) => Math.floor((size * piece) / (allowed + 1));
  const nearAnEnd = (at) => Math.min(at, letters.length - at) < TOLERANT_REGION;
  const starts = Array.from({ length: allowed && allowed + 1 }, (_, piece) =>
    occurrences(wanted.slice(cut(piece), cut(piece + 1)), letters, nearAnEnd).map((at) =>
      Math.max(at - cut(piece) - allowed, 0),
    ),
  );
  const windowAt = (start) => [letters.slice(start, start + size + 2 * allowed), start];
  return [...new Map(starts.flat().sort((a, b) => b - a).map(windowAt))].flatMap(([window, at]) => {
    const [mistakes, end] = window.includes(wanted) ? [Infinity] : closest(wanted, window);
    return mistakes > allowed ? [] : { start: Math.max(at + end - size, at), end: at + end, mistakes };
  });
}

function find(phrase, paste) {
  const [wanted, hasDigits] = phrase;
  const exact = occurrences(wanted, hasDigits ? paste.normalised : paste.letters).map((at) => {
    const start = hasDigits ? withoutDigits(paste.normalised.slice(0, at)).length : at;
    return { start, end: start + withoutDigits(wanted).length, mistakes: 0 };
  });
  const byEnd = new Map([...damaged(phrase, paste), ...exact].map((span) => [span.end, span]));
  return sorted(byEnd.values(), (span) => [span.mistakes, span.start]);
}

/** The first place where a phrase starts between `low` and `high`. An intact one is preferred. */
function between(low, high, phrase, paste, slack = () => 0) {
  const [wanted, hasDigits] = phrase;
  const at = hasDigits ? -1 : paste.letters.slice(low, high + wanted.length).indexOf(wanted);
  if (at >= 0) return { start: low + at, end: low + at + wanted.length, mistakes: 0 };
  return find(phrase, paste).find((span) => low - slack(span) <= span.start && span.start <= high);
}

function chains([first, ...later], paste) {
  const extend = (part) => ({ start, end, mistakes }) => {
    const next = between(end, end + GAP, part, paste, (span) => span.mistakes + mistakes);
    return next ? { start, end: next.end, mistakes: mistakes + next.mistakes } : [];
  };
  return later.reduce((spans, part) => spans.flatMap(extend(part)), find(first, paste));
}

function cutOff({ parts, cuts }, paste) {
  const end = paste.letters.length;
  return cuts.flatMap(([index, least]) => {
    const [wanted, hasDigits] = parts[index];
    const text = hasDigits ? paste.normalised : paste.letters;
    let kept = wanted.length;
    while (kept >= least && !text.endsWith(wanted.slice(0, kept))) kept--;
    if (kept < least) return [];
    const rest = end - kept;
    const heads = index ? chains(parts.slice(0, index), paste) : [{ start: rest, end: rest }];
    const near = heads.filter((head) => head.end <= rest && rest - head.end <= GAP);
    return near.map((head) => ({ mistakes: 0, ...head, end, cut: true }));
  });
}

export function spansOf(signature, paste, mayBeCut) {
  const whole = chains(signature.parts, paste).map((span) => ({ ...span, cut: false }));
  return [...whole, ...(mayBeCut ? cutOff(signature, paste) : [])].filter(({ start, end }) => {
    const within = (reach) => (one) => between(Math.max(start - reach, 0), end + reach, one, paste);
    return signature.required.every(within(CONTEXT)) && !signature.forbidden.some(within(NEAR));
  });
}
