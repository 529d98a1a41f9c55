// A phrase is [letters, hasDigits, allowed, isLiteral], and a span is {start, end, mistakes}.
import { withoutDigits } from "./paste.js";
import { find, sorted, tables } from "./python.js";

const { TOLERANT_REGION, OCCURRENCES, BLOCK } = tables.haystack;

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

function occurrences(needle, text, start, end) {
  const places = [];
  while (places.length < OCCURRENCES) {
    const found = find(text, needle, start, end);
    if (found < 0) return places;
    places.push(found);
    start = found + 1;
  }
  while (places.length < 2 * OCCURRENCES) {
    const found = text.slice(start, end).lastIndexOf(needle);
    if (found < 0) break;
    places.push(start + found);
    end = start + found + needle.length - 1;
  }
  return places;
}

export class Haystack {
  constructor(normalised) {
    this.withDigits = normalised;
    this.letters = withoutDigits(normalised);
    this.found = new Map();
    const size = this.letters.length;
    const ends = [
      [0, TOLERANT_REGION],
      [size - TOLERANT_REGION, size],
    ];
    this.tolerantRegions = size <= 2 * TOLERANT_REGION ? [[0, size]] : ends;
    this.lettersBeforeBlock = [0];
    for (let start = 0; start < normalised.length; start += BLOCK) {
      const block = withoutDigits(normalised.slice(start, start + BLOCK));
      this.lettersBeforeBlock.push(this.lettersBeforeBlock.at(-1) + block.length);
    }
  }

  find(phrase) {
    if (!this.found.has(phrase)) {
      const spans = [...this.damaged(phrase), ...this.exact(phrase)];
      const byEnd = new Map(spans.map((span) => [span.end, span]));
      this.found.set(
        phrase,
        sorted(byEnd.values(), (span) => [span.mistakes, span.start]),
      );
    }
    return this.found.get(phrase);
  }

  exact([wanted, hasDigits]) {
    const text = hasDigits ? this.withDigits : this.letters;
    return occurrences(wanted, text, 0, text.length).map((found) => {
      const start = hasDigits ? this.lettersBefore(found) : found;
      return { start, end: start + withoutDigits(wanted).length, mistakes: 0 };
    });
  }

  damaged([wanted, , allowed]) {
    if (!allowed) return [];
    const size = wanted.length;
    const cut = (piece) => Math.floor((size * piece) / (allowed + 1));
    const starts = [];
    for (let piece = 0; piece <= allowed; piece++) {
      const needle = wanted.slice(cut(piece), cut(piece + 1));
      for (const region of this.tolerantRegions) {
        for (const found of occurrences(needle, this.letters, ...region)) {
          starts.push(Math.max(found - cut(piece) - allowed, 0));
        }
      }
    }
    const windowAt = (start) => [this.letters.slice(start, start + size + 2 * allowed), start];
    const windows = new Map(starts.sort((a, b) => b - a).map(windowAt));
    return [...windows].flatMap(([window, start]) => {
      if (window.includes(wanted)) return [];
      const [mistakes, end] = closest(wanted, window);
      const span = { start: Math.max(start + end - size, start), end: start + end, mistakes };
      return mistakes <= allowed ? [span] : [];
    });
  }

  lettersBefore(position) {
    const block = Math.floor(position / BLOCK);
    const rest = withoutDigits(this.withDigits.slice(block * BLOCK, position));
    return this.lettersBeforeBlock[block] + rest.length;
  }
}
