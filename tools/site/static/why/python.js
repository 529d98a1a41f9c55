// What the port needs of Python: its strings and its ordering. Each other file here follows the
// module of the same name in torchbook/why, which explains the rules, and reads its constants.
import { load } from "../tables.js";

export const tables = await load("why.json");
const { SPACES, FOLDS } = tables.text;
const BREAK = "\\n-\\r\\x1c-\\x1e\\x85\\u2028\\u2029";
const LINE = new RegExp(`([^${BREAK}]*)(?:\\r\\n|[${BREAK}]|$)`, "g");

export function splitLines(text, keepEnds = false) {
  return Array.from(text.matchAll(LINE))
    .filter((line) => line[0])
    .map((line) => line[keepEnds ? 0 : 1]);
}

export function casefold(text) {
  return text.toLowerCase().replace(/[^\0-\x7f]/g, (letter) => FOLDS[letter] ?? letter);
}

export function strip(text) {
  const isOuter = (spaces, at) => at === 0 || at + spaces.length === text.length;
  const outer = SPACES.all(text).filter((spaces) => isOuter(spaces[0], spaces.index));
  const start = outer[0]?.index === 0 ? outer.shift()[0].length : 0;
  return text.slice(start, outer[0]?.index);
}

export function oneLine(...parts) {
  return strip(SPACES.replace(parts.join(" "), " "));
}

/** The place `count` characters after `index`, or before it. An emoji is one, as in Python. */
export function move(text, index, count) {
  for (; count > 0 && index < text.length; count--) index += text.codePointAt(index) > 0xffff ? 2 : 1;
  for (; count < 0 && index > 0; count++) index -= text.codePointAt(index - 2) > 0xffff ? 2 : 1;
  return index;
}

export function tail(text, count) {
  return text.slice(move(text, text.length, -count));
}

/** `text.find(needle, start, end)`. */
export function find(text, needle, start, end) {
  const found = text.slice(start, end).indexOf(needle);
  return found < 0 ? found : start + found;
}

/** Compares two tuples of numbers. */
export function compare(one, other) {
  return one.map((value, place) => value - other[place]).find(Boolean) ?? 0;
}

export function sorted(items, key) {
  return [...items].sort((one, other) => compare(key(one), key(other)));
}

export function sum(numbers) {
  return numbers.reduce((total, number) => total + number, 0);
}
