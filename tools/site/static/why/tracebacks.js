import { plain } from "./paste.js";
import { move, sorted, splitLines, strip, tables, tail } from "./python.js";

const { REACH, MESSAGE_LINES, EXCEPTION, LANDMARK, WARNING, FRAMES, LIBRARY } = tables.tracebacks;

function openings(text) {
  const places = [];
  let ended = false;
  for (const mark of LANDMARK.all(text)) {
    const { chain, opening } = mark.groups;
    if (ended && !chain) places.push(mark.index);
    ended = !chain && !opening && !strip(mark[0]).endsWith("raised:");
  }
  return places;
}

export function inOneTraceback(text, ...ends) {
  const [first, second] = ends.sort((a, b) => a - b);
  if (second > move(text, first, REACH)) return false;
  const before = plain(text.slice(move(text, first, -Math.floor(REACH / 10)), first));
  const both = `${before}\n${plain(text.slice(first, second))}`;
  return openings(both).every((opening) => opening <= before.length);
}

export function tracebackAbove(text, lineEnd) {
  const above = plain(text.slice(move(text, lineEnd, -REACH), lineEnd));
  const lastLines = splitLines(above).slice(-MESSAGE_LINES);
  if (!lastLines.some((line) => EXCEPTION.match(line)) || isWarning(lastLines.at(-1))) return "";
  return above.slice(openings(above).at(-1));
}

export function lastOwnFrame(traceback) {
  const frames = FRAMES.flatMap((pattern) => pattern.all(traceback));
  const own = frames.filter(({ groups }) => !LIBRARY.search(groups.file.replaceAll("\\", "/")));
  if (!own.length) return null;
  const { file, line, code } = sorted(own, (frame) => [-frame.index])[0].groups;
  return { file, line: Number(line.slice(0, 9)), code: code ? strip(code) : null };
}

export function lastException(text) {
  return EXCEPTION.all(plain(tail(text, REACH))).at(-1)?.[0];
}

export function isWarning(line) {
  return WARNING.search(line) && !EXCEPTION.match(line);
}
