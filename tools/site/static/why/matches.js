// A match is a span with its cause, signature and strength.
import { Haystack } from "./haystack.js";
import { plain } from "./paste.js";
import { compare, sorted, tables, tail } from "./python.js";
import { cutOff, isSpeltIn, whole } from "./signature.js";
import { inOneTraceback, isWarning, lastException } from "./tracebacks.js";

const { OURS, OTHERS, TRACEBACK, SPELT, FULL_STOP, PLACES, REACH } = tables.matches;
const [ERROR, CUT_ERROR, GENERAL, WEAK, CUT_WEAK] = [0, 1, 2, 3, 4];

export function isWeak(match) {
  return match.strength >= WEAK;
}

function rank(match) {
  return [match.strength, match.mistakes > 0, isWeak(match) ? -match.end : match.start];
}

function overlap(one, other) {
  return one.start < other.end && other.start < one.end;
}

export function namesOnlyAnotherLibrary(letters) {
  const isNamed = (name) => letters.includes(name);
  return !OURS.some(isNamed) && OTHERS.some(isNamed);
}

function holds({ cause, signature, start, end }, haystack, paste) {
  const from = Math.max(start - TRACEBACK, 0);
  const around = haystack.letters.slice(from, end + Math.floor(TRACEBACK / 10));
  if (!cause.any_library && namesOnlyAnotherLibrary(around)) return false;
  if (!signature.spellings.length) return true;
  const [first, last] = [paste.lineAt(Math.max(start - SPELT, 0)), paste.lineAt(end + SPELT)];
  return isSpeltIn(signature, plain(paste.text.slice(first.start, last.end)));
}

function candidatesIn(paste) {
  const haystack = new Haystack(paste.normalised);
  const mayBeCut = !FULL_STOP.search(tail(paste.text, SPELT));
  return tables.causes.flatMap((cause) => {
    const placesOf = (signatures, ifWhole, ifCut) =>
      signatures.flatMap((signature) => {
        const as = (strength) => (span) => ({ ...span, cause, signature, strength });
        const cut = mayBeCut ? cutOff(signature, haystack) : [];
        return [...whole(signature, haystack).map(as(ifWhole)), ...cut.map(as(ifCut))];
      });
    const strong = cause.general ? [GENERAL, GENERAL] : [ERROR, CUT_ERROR];
    const places = [...placesOf(cause.match, ...strong), ...placesOf(cause.weak, WEAK, CUT_WEAK)];
    const kept = [];
    for (const match of sorted(places, rank)) {
      const isNew = kept.length < PLACES && !kept.some((other) => overlap(match, other));
      if (isNew && holds(match, haystack, paste)) kept.push(match);
    }
    return kept;
  });
}

function readsBetter(other, match) {
  if (other === match || !overlap(match, other)) return false;
  if (match.cause.hides.includes(other.cause.id) && match.mistakes <= other.mistakes) {
    return match.strength === CUT_ERROR && match.end <= other.end;
  }
  if (match.strength === CUT_ERROR && other.strength === CUT_ERROR) {
    return other.start <= match.start;
  }
  return compare([other.strength, other.mistakes], [match.strength, match.mistakes]) < 0;
}

function hides(other, match, paste) {
  const givesWay = match.cause.general && other.strength < GENERAL;
  if (!givesWay && !other.cause.hides.includes(match.cause.id)) return false;
  return (
    overlap(other, match) ||
    (Math.abs(other.start - match.start) < REACH &&
      inOneTraceback(paste.text, paste.lineAt(other.start).end, paste.lineAt(match.start).end))
  );
}

function warnsBeforeAnException(match, paste) {
  const line = paste.lineAt(match.start);
  return isWarning(line.text) && lastException(paste.text.slice(line.end));
}

function finalRank(match, paste) {
  const isVague = isWeak(match) && lastException(paste.lineAt(match.start).text);
  return rank(isVague ? { ...match, strength: GENERAL } : match);
}

export function bestMatches(paste) {
  const candidates = candidatesIn(paste);
  const matches = candidates.filter(
    (match) =>
      (match.strength === ERROR && !match.mistakes) ||
      !candidates.some((other) => readsBetter(other, match)),
  );
  const [best, ranks] = [new Map(), new Map()];
  for (const match of sorted(matches, rank)) {
    if (best.has(match.cause)) continue;
    const heir = matches.find((other) => hides(other, match, paste)) ?? match;
    if (!ranks.has(heir.cause)) ranks.set(heir.cause, finalRank(match, paste));
    if (heir === match) best.set(match.cause, match);
  }
  const found = sorted(best.values(), (match) => ranks.get(match.cause));
  return found.every(isWeak) ? found.filter((one) => !warnsBeforeAnException(one, paste)) : found;
}
