// Asks the rules about each place where a signature is found, as matches.py does.
import { sorted, tables } from "./facts.js";
import { Excerpts, Pair } from "./paste.js";
import { spansOf } from "./phrases.js";

const { FULL_STOP, PLACES, NEAR, ORDERS, READINGS } = tables.matches;

const rank = (match, order = "places") => ORDERS[order].map((key) => match.value(key));
const first = (fact, it, others) =>
  others.find((other) => other !== it && new Pair({ it, other }).value(fact));

function holds(match) {
  const { spellings, conditions } = match.signature;
  const isSpelt = (spelling) => READINGS.spelling.some((text) => spelling.search(match.value(text)));
  return spellings.every(isSpelt) && match.meets(conditions) && !match.value("ignored");
}

function candidatesIn(paste) {
  const mayBeCut = !FULL_STOP.search(paste.text.slice(-NEAR));
  return tables.causes.flatMap((cause) => {
    const places = cause.signatures.flatMap(([signature, weak]) =>
      spansOf(signature, paste, mayBeCut).map((at) => new Excerpts({ ...at, paste, cause, signature, weak })),
    );
    const kept = [];
    for (const match of sorted(places, rank)) {
      if (kept.length < PLACES && !first("overlap", match, kept) && holds(match)) kept.push(match);
    }
    return kept;
  });
}

export function bestMatches(paste) {
  const matches = candidatesIn(paste).filter((match, _, all) => !first("misread", match, all));
  const [best, ranks] = [new Map(), new Map()];
  for (const match of sorted(matches, rank)) {
    if (best.has(match.cause)) continue;
    const heir = first("gives_way", match, matches) ?? match;
    if (!ranks.has(heir.cause)) ranks.set(heir.cause, rank(match, "answers"));
    if (heir === match) best.set(match.cause, match);
  }
  const found = sorted(best.values(), (match) => ranks.get(match.cause));
  const hasCompany = found.some((match) => match.value("company"));
  return found.filter((match) => hasCompany || !match.value("needs_company"));
}
