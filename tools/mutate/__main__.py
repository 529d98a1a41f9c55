"""python -m tools.mutate [RECIPE...]: exits 1 if a planted fault goes unnoticed."""

import argparse
import sys
import tempfile
from collections import Counter
from contextlib import closing
from pathlib import Path

from tools.mutate.faults import choose
from tools.mutate.trial import Trial
from torchbook.content.recipe_bundle import find_recipe, recipes
from torchbook.errors import TorchbookError


def _try_recipe(trial: Trial, recipe: Path, count: int, seed: int) -> Counter[str]:
    verdicts, catchers = Counter[str](), set()
    for fault in choose(recipe, count, seed):
        found = trial.catchers(recipe, fault)
        catchers.update(found)
        verdict = "caught" if found else "MISSED"
        verdicts[verdict] += 1
        print(f"{verdict}  {fault.kind}, line {fault.line}: {fault.name}", flush=True)
        if found:
            print(f"        by {found[0].rpartition('/')[2]}", flush=True)
    trial.require_sound(catchers)
    return verdicts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", metavar="RECIPE", nargs="*", help="default: every recipe")
    parser.add_argument("--faults", type=int, default=3, help="in each recipe (default: 3)")
    parser.add_argument("--seed", type=int, default=0, help="another seed picks other faults")
    arguments = parser.parse_args()
    verdicts = Counter[str]()
    try:
        chosen = list(map(find_recipe, arguments.names or recipes()))
        with tempfile.TemporaryDirectory() as folder, closing(Trial(Path(folder))) as trial:
            for recipe in chosen:
                verdicts += _try_recipe(trial, recipe, arguments.faults, arguments.seed)
    except TorchbookError as error:
        print(error, file=sys.stderr)
        return 2
    print(f"\n{verdicts['caught']} of {verdicts.total()} faults caught in {len(chosen)} recipes.")
    return int(verdicts["MISSED"] > 0)


if __name__ == "__main__":
    sys.exit(main())
