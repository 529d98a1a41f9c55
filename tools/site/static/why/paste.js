// A paste, and the parts of it that the rules are given. Python's bytes are strings here.
import { Facts, tables, through } from "./facts.js";

const { CLEANING, TO_ASCII, WIDE_RUN } = tables.rulebook;
const { FOREIGN_PUNCTUATION, KEPT, FOLDS } = tables.letters;
const { REACH, MESSAGE, LETTERS_BEFORE, LETTERS_AFTER, NEAR } = tables.excerpts;
const BREAK = "\\n-\\r\\x1c-\\x1e\\x85\\u2028\\u2029";
const LINE = new RegExp(`(?=[^])([^${BREAK}]{0,${tables.paste.CHUNK}})(?:\\r\\n|[${BREAK}])?`, "g");

export const withoutDigits = (squeezed) => squeezed.replace(/[0-9]+/g, "");

function squeeze(text) {
  const folded = text.toLowerCase().replace(/[^\0-\x7f]/g, (letter) => FOLDS[letter] ?? letter);
  const bytes = new TextEncoder().encode(FOREIGN_PUNCTUATION.replace(folded, ""));
  return bytes.reduce((kept, byte) => kept + KEPT[byte], "");
}

function cleaned(line, ...stages) {
  const narrow = WIDE_RUN.replace(line, (run) => Array.from(run, (c) => TO_ASCII[c]).join(""));
  return through(stages.flatMap((stage) => CLEANING[stage]), narrow);
}

export class Paste {
  constructor(text) {
    Object.assign(this, { text, normalised: "", letters: "", lines: [] });
    for (const { 0: whole, 1: line, index } of text.matchAll(LINE)) {
      const stages = ["litter", "no_evidence", "litter_of_a_line", "no_evidence_in_a_line"];
      const normalised = squeeze(cleaned(line, ...stages));
      this.normalised += normalised;
      this.letters += withoutDigits(normalised);
      this.lines.push({ bounds: [index, index + whole.length], after: this.letters.length });
    }
  }

  lineAt(letter) {
    const line = this.lines.find(({ after }) => after > Math.min(letter, this.letters.length - 1));
    return this.letters ? line.bounds : [0, this.text.length];
  }

  plain(start, end) {
    const lines = this.text.slice(Math.max(start, 0), end).matchAll(LINE);
    return Array.from(lines, ([, line]) => cleaned(line, "litter", "litter_of_a_line")).join("\n");
  }
}

const GIVEN = {
  bounds: ({ paste, start }) => paste.lineAt(start),
  line: ({ paste }, [start, end]) => paste.plain(start, end),
  above: ({ paste }, [, end]) => paste.plain(end - REACH, end),
  message: ({ paste }, [start, end]) => paste.plain(start, end + MESSAGE),
  rest: ({ paste }, [, end]) => paste.plain(Math.max(end, paste.text.length - REACH)),
  near: ({ paste, start, end }) => paste.plain(paste.lineAt(start - NEAR)[0], paste.lineAt(end + NEAR)[1]),
  letters: ({ paste, start, end }) => paste.letters.slice(Math.max(start - LETTERS_BEFORE, 0), end + LETTERS_AFTER),
  next_letters: ({ paste, end }) => paste.letters.slice(end, end + NEAR),
};

export class Excerpts extends Facts {
  static atEndOf(text) {
    const paste = new Paste(text.slice(-REACH));
    return new Excerpts({ paste, start: paste.letters.length, end: paste.letters.length });
  }

  workOut(name) {
    return GIVEN[name]?.(this, name !== "bounds" && this.value("bounds")) ?? super.workOut(name);
  }

  get frame() {
    const [file, line, code] = ["own_file", "own_line", "own_code"].map((name) => this.value(name));
    return this.value("own_frame") ? { file, line: Number(line), code: code || null } : null;
  }
}

export class Pair extends Facts {
  workOut(name) {
    if (name !== "both") return super.workOut(name);
    const { it, other } = this;
    const [first, second] = [it, other].map((one) => one.value("bounds")[1]).sort((a, b) => a - b);
    if (Math.abs(it.start - other.start) > REACH || second - first > REACH) return "";
    return `${it.paste.plain(first - REACH / 10, first)}\0\n${it.paste.plain(first, second)}`;
  }
}
