import { entries, rank } from "../search.js";
import { namesOnlyAnotherLibrary } from "./matches.js";
import { normalise, plain } from "./paste.js";
import { move, strip, tables, tail } from "./python.js";
import { lastException } from "./tracebacks.js";

const { PAGES, CHARACTERS, SAYS_NOTHING, REACH } = tables.guesses;

export function guessPages(text) {
  const end = tail(text, REACH);
  if (namesOnlyAnotherLibrary(normalise(end))) return [];
  const message = lastException(text) ?? tail(strip(plain(end)), CHARACTERS);
  const words = SAYS_NOTHING.replace(message.slice(0, move(message, 0, CHARACTERS)), " ");
  return rank(words, entries("page"), { forgiveTypos: false }).slice(0, PAGES);
}
