// Ranks the site's documents and sections by the rules of `torchbook search`.
import { load } from "./tables.js";

const index = await load("search.json");
const { TOKEN, ENDING, FILLER, MAX_WORDS, GOOD_ENOUGH, TERM, ENGLISH } = index;
const scores = new Map(Object.entries(index.scores));
const IS_CHINESE = new RegExp(`^[${index.CHINESE}]`);
index.entries.forEach((entry, number) => (entry.number = number));

export function entries(...kinds) {
  return index.entries.filter(({ kind }) => kinds.includes(kind));
}

function tokens(text) {
  const all = TOKEN.all(text.normalize("NFKC").toLowerCase()).flatMap(([token]) => {
    if (!IS_CHINESE.test(token)) return [token];
    return Array.from({ length: Math.max(token.length - 1, 1) }, (_, i) => token.slice(i, i + 2));
  });
  return [...new Set(all)];
}

function wordsOf(query) {
  const words = tokens(query).filter((word) => !FILLER.split(" ").includes(word));
  return words.slice(0, MAX_WORDS);
}

/** Whether one letter is wrong, missing or extra, or two neighbours are swapped. */
function oneSlip(known, typed) {
  let same = 0;
  while (same < typed.length && known[same] === typed[same]) same++;
  const [a, b] = [known.slice(same), typed.slice(same)];
  const swapped = b[1] + b[0] + b.slice(2);
  return a.slice(1) === b.slice(1) || a.slice(1) === b || a === b.slice(1) || a === swapped;
}

/** The stems that a word may stand for, and how sure each is. */
function readings(word, forgiveTypos) {
  const stem = ENDING.replace(word, "");
  if (scores.has(stem)) return [[stem, 1]];
  if (!forgiveTypos) return [];
  const isClose = IS_CHINESE.test(word)
    ? (known) => word.length === 1 && known.includes(word)
    : (known) =>
        word.length > 3 && (known.startsWith(word) || oneSlip(known, stem) || oneSlip(known, word));
  return [...scores.keys()].filter(isClose).map((known) => [known, 0.7]);
}

/** The score of each candidate that has the word. A word that few of them have counts more. */
function matches(stems, candidates) {
  const best = new Map();
  for (const [stem, sureness] of stems) {
    const byNumber = new Map(JSON.parse(scores.get(stem)));
    const having = candidates.filter(({ number }) => byNumber.has(number));
    const rarity = Math.log(1.5 + candidates.length / having.length);
    for (const entry of having) {
      const score = sureness * rarity * byNumber.get(entry.number);
      best.set(entry, Math.max(best.get(entry) ?? 0, score));
    }
  }
  return best;
}

/** The score of each candidate. With `everyWord`, it is 0 unless the candidate has all the words. */
function scored(query, candidates, { forgiveTypos = true, everyWord = false } = {}) {
  const words = wordsOf(query);
  const found = words.map((word) => matches(readings(word.slice(0, 60), forgiveTypos), candidates));
  const phrase = tokens(query).join(" ");
  const total = (entry) => {
    const own = found.filter((one) => one.has(entry)).map((one) => one.get(entry));
    if (everyWord && own.length < words.length) return 0;
    const boost = entry.names?.includes(phrase) ? 3 : entry.keywords?.includes(phrase) ? 1.5 : 1;
    return own.reduce((sum, score) => sum + score, 0) * own.length ** 0.5 * boost;
  };
  return new Map(candidates.map((entry) => [entry, total(entry)]));
}

function bestFirst(totals) {
  const all = [...totals].sort((one, other) => other[1] - one[1]);
  return all.filter(([, total]) => total > GOOD_ENOUGH * all[0][1]).map(([entry]) => entry);
}

export function rank(query, candidates, options) {
  return bestFirst(scored(query, candidates, options));
}

/** The section that fits best, or nothing if that is the opening. */
function bestSection(query, document, sections) {
  // The words of the document's title led to it. The others say where in it to go.
  const stems = wordsOf(query).map((word) => ENDING.replace(word, ""));
  const others = stems.filter((stem) => !IS_CHINESE.test(stem) && !document.stems.includes(stem));
  if (!others.length) return undefined;
  const headed = sections.filter(({ stems }) => others.some((stem) => stems?.includes(stem)));
  const [best] = rank(query, headed.length ? headed : sections);
  return best?.anchor ? best : undefined;
}

/** Pairs of a document and its section, best first. One section that fits well lifts a document. */
export function find(typed) {
  const english = TERM.all(typed).map(([term]) => ENGLISH[term]);
  const query = [typed, ...english].join(" ");
  const bySection = scored(query, entries("section"));
  const sectionsOf = ({ number }) => [...bySection.keys()].filter(({ within }) => within === number);
  const totals = [...scored(query, entries("page", "manual", "recipe"))].map(([entry, total]) => [
    entry,
    total + Math.max(0, ...sectionsOf(entry).map((section) => bySection.get(section))),
  ]);
  return bestFirst(totals).map((entry) => [entry, bestSection(query, entry, sectionsOf(entry))]);
}
