// Loads the tables that the build writes from the Python source.

/** A regular expression with the methods of Python's. Each form is compiled when first used. */
class Pattern {
  constructor(source) {
    this.source = source;
  }

  search(text) {
    return (this.anywhere ??= new RegExp(this.source, "u")).exec(text);
  }

  match(text) {
    return (this.atStart ??= new RegExp(`^(?:${this.source})`, "u")).exec(text);
  }

  fullmatch(text) {
    return (this.whole ??= new RegExp(`^(?:${this.source})$`, "u")).exec(text);
  }

  all(text) {
    return [...text.matchAll((this.every ??= new RegExp(this.source, "gu")))];
  }

  replace(text, replacement) {
    return text.replace((this.every ??= new RegExp(this.source, "gu")), replacement);
  }
}

export async function load(name) {
  const response = await fetch(new URL(name, import.meta.url));
  if (!response.ok) throw new Error(`${name} did not load (${response.status})`);
  const revive = (_, value) => (value?.$regex ? new Pattern(value.$regex) : value);
  return JSON.parse(await response.text(), revive);
}
