// The interpreter of the rules in torchbook/why/rules, and the twin of facts.py.
import { load } from "../tables.js";

export const tables = await load("why.json");
const { DEFINITIONS } = tables.rulebook;
const PLACEHOLDER = /\{([a-z_]+)\}/g;
const OPERATORS = {
  is: (left, right) => !left === !right,
  "<": (left, right) => left < right,
  "<=": (left, right) => left <= right,
  "==": (left, right) => left === right,
  in: (left, right) => right.includes(left),
};

const filled = (template, valueOf) => template.replace(PLACEHOLDER, (_, n) => valueOf(n) || "");
const row = (template, groups) => filled(template, (name) => groups[name]);
const ACTIONS = {
  replace: ([pattern], by, text) => pattern.replace(text, (...found) => row(by, found.at(-1))),
  keep([pattern], _, text) {
    const found = pattern.search(text);
    const groups = Object.entries(found?.groups ?? {}).filter(([name]) => name[0] !== "$");
    return groups.length ? groups.at(-1)[1] : (found?.[0] ?? "");
  },
  rows(patterns, template, text) {
    const rows = sorted(patterns.flatMap((one) => one.all(text)), (found) => [-found.index]);
    return rows.map((found) => row(template, found.groups)).join("\n");
  },
};

export function through(steps, text) {
  return steps.reduce((text, [action, ...step]) => text && ACTIONS[action](...step, text), text);
}

/** By a key that is a list of numbers. */
export function sorted(items, key) {
  const compare = (one, other) => one.map((value, at) => value - other[at]).find(Boolean) ?? 0;
  return [...items].sort((one, other) => compare(key(one), key(other)));
}

export class Facts {
  constructor(given) {
    Object.assign(this, given);
  }

  value(operand) {
    if (/^\d+$/.test(operand)) return Number(operand);
    if (operand[0] === "-") return -this.value(operand.slice(1));
    const read = (from, name) => from[name] ?? (from[name] = from.workOut(name));
    return operand.split(".").reduce(read, this);
  }

  workOut(name) {
    const [, operand, says, steps] = DEFINITIONS[name].find(([when]) => this.meets(when)) ?? [];
    if (!steps) return "";
    return through(steps, operand ? this.value(operand) : filled(says, (n) => this.value(n)));
  }

  meets(conditions) {
    return conditions.every(([one, how, other]) => OPERATORS[how](this.value(one), this.value(other)));
  }

  said(template, groups) {
    const valueOf = (name) => groups[name] || (name in DEFINITIONS && this.value(name));
    const names = Array.from(template.matchAll(PLACEHOLDER), ([, name]) => name);
    return names.every(valueOf) ? filled(template, valueOf) : "";
  }
}
