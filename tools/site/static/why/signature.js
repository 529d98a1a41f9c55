// Signatures arrive parsed: {parts, required, forbidden, spellings}.
import { withoutDigits } from "./paste.js";
import { find, sum, tables } from "./python.js";

const { GAP, NEAR, CONTEXT, SHORTEST_CUT, SHORTEST_REST, ERROR, OPENING, TEMPLATE, LINE_BREAK } =
  tables.signature;

function following(chain, part, paste) {
  const [letters, hasDigits] = part;
  const found = find(paste.letters, letters, chain.end, chain.end + GAP + letters.length);
  if (found >= 0 && !hasDigits) return { start: found, end: found + letters.length, mistakes: 0 };
  const [low, high] = [chain.end - chain.mistakes, chain.end + GAP];
  return paste.find(part).find((span) => low - span.mistakes <= span.start && span.start <= high);
}

function chains(parts, paste) {
  if (!parts.every((part) => paste.find(part).length)) return [];
  const extend = (spans, part) =>
    spans.flatMap((span) => {
      const next = following(span, part, paste);
      return next ? [{ ...span, end: next.end, mistakes: span.mistakes + next.mistakes }] : [];
    });
  return parts.slice(1).reduce(extend, paste.find(parts[0]));
}

function inContext({ required, forbidden }, span, paste) {
  const within = (reach) => (phrase) => {
    const [letters, hasDigits] = phrase;
    const [low, high] = [Math.max(span.start - reach, 0), span.end + reach];
    if (!hasDigits && find(paste.letters, letters, low, high) >= 0) return true;
    return paste.find(phrase).some(({ start }) => low <= start && start <= high);
  };
  return (
    !TEMPLATE.some((word) => paste.letters.startsWith(word, span.end)) &&
    required.every(within(CONTEXT)) &&
    !forbidden.some(within(NEAR))
  );
}

export function whole(signature, paste) {
  return chains(signature.parts, paste).filter((span) => inContext(signature, span, paste));
}

export function cutOff(signature, paste) {
  const { parts } = signature;
  const bare = parts.map(([letters]) => withoutDigits(letters));
  if (!bare.some((letters) => letters.includes(paste.letters.slice(-3)))) return [];
  const sizes = bare.map((letters) => letters.length);
  const end = paste.letters.length;
  const opening = parts[0][0].slice(0, OPENING).lastIndexOf(ERROR);
  const pastOpening = opening < 0 ? 0 : opening + ERROR.length + SHORTEST_REST;
  const needed = Math.max(SHORTEST_CUT, Math.floor(sum(sizes) / 2), pastOpening);
  return parts.flatMap(([letters, hasDigits], index) => {
    if (parts.slice(index + 1).some(([, , , isLiteral]) => isLiteral)) return [];
    const text = hasDigits ? paste.withDigits : paste.letters;
    const least = Math.max(needed - sum(sizes.slice(0, index)), 4);
    let kept = letters.length;
    while (kept >= least && !text.endsWith(letters.slice(0, kept))) kept--;
    if (kept < least) return [];
    const rest = end - kept;
    const heads = index ? chains(parts.slice(0, index), paste) : [{ start: rest, end: rest }];
    return heads
      .filter((head) => head.end <= rest && rest - head.end <= GAP)
      .map((head) => ({ mistakes: 0, ...head, end }))
      .filter((span) => inContext(signature, span, paste));
  });
}

export function isSpeltIn({ spellings }, message) {
  const readings = [message, message.replaceAll("\n", ""), LINE_BREAK.replace(message, "")];
  return spellings.every((spelling) => readings.some((text) => spelling.search(text)));
}
