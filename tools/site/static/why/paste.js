// Python's bytes are strings here, with one character for each byte.
import { casefold, move, splitLines, tables } from "./python.js";

const { CHUNK, TO_ASCII, FULL_WIDTH, COLOUR, SPELT_OUT, ENTITY, ENVIRONMENT } = tables.paste;
const { FOREIGN_PUNCTUATION, PREFIXES, LISTING, LOOKALIKES, NOT_ALPHANUMERIC } = tables.paste;
const KEPT = Array.from(LOOKALIKES, (letter, byte) =>
  NOT_ALPHANUMERIC.includes(String.fromCharCode(byte)) ? "" : letter,
);

function squeeze(text) {
  const bytes = new TextEncoder().encode(FOREIGN_PUNCTUATION.replace(casefold(text), ""));
  return bytes.reduce((kept, byte) => kept + KEPT[byte], "");
}

function withoutLitter(text) {
  const toAscii = (run) => Array.from(run, (sign) => TO_ASCII[sign.charCodeAt(0)]).join("");
  text = FULL_WIDTH.replace(text, toAscii);
  for (const litter of [COLOUR, SPELT_OUT, ENTITY]) text = litter.replace(text, "");
  return text.replaceAll("\x1b", "");
}

function withoutPrefixes(line) {
  const prefixes = PREFIXES.match(line);
  return prefixes ? line.slice(prefixes[0].length).replace(/^:/, "") : line;
}

export function withoutDigits(squeezed) {
  return squeezed.replace(/[0-9]+/g, "");
}

export function normalise(text) {
  const lines = splitLines(ENVIRONMENT.replace(withoutLitter(text), ""));
  const messages = lines.map(withoutPrefixes).filter((line) => !LISTING.fullmatch(line));
  return squeeze(messages.join(""));
}

export function plain(text) {
  return splitLines(withoutLitter(text)).map(withoutPrefixes).join("\n");
}

/** Pieces of a text that starts at `start`, after `before` letters, each with its own place. */
function placed(texts, start, before) {
  return texts.map((text) => {
    const normalised = normalise(text);
    const piece = { text, normalised, start, before };
    piece.end = start += text.length;
    piece.after = before += withoutDigits(normalised).length;
    return piece;
  });
}

function* chunks(text) {
  for (let start = 0; start < text.length; ) {
    let chunk = text.slice(start, move(text, start, CHUNK));
    if (start + chunk.length < text.length) {
      chunk = chunk.slice(0, chunk.lastIndexOf("\n") + 1) || chunk;
    }
    yield chunk;
    start += chunk.length;
  }
}

export class Paste {
  constructor(text) {
    this.text = text;
    this.chunks = placed([...chunks(text)], 0, 0);
    this.normalised = this.chunks.map((chunk) => chunk.normalised).join("");
  }

  lineAt(letter) {
    letter = Math.min(letter, this.chunks.at(-1).after - 1);
    const chunk = this.chunks.find(({ after }) => after > letter);
    chunk.lines ??= placed(splitLines(chunk.text, true), chunk.start, chunk.before);
    return chunk.lines.find(({ after }) => after > letter) ?? chunk.lines.at(-1);
  }
}
