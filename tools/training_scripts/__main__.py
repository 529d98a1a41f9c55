"""python -m tools.training_scripts FIRST_SEED COUNT: print one line of JSON for each seed.

Each script runs three times: healthy without and with the audit, and with its bug under the audit.
"""

import gc
import importlib
import json
import sys

import torch

from tools.run_causes import run
from tools.training_scripts.scripts import design, planted_bug, script


def judge(seed: int) -> dict[str, object]:
    chosen = design(seed)
    (healthy, _), (broken, culprits) = script(chosen), script(chosen, bug := planted_bug(chosen))
    plain, sound, faulty = run(healthy), run(healthy, audited=True), run(broken, audited=True)
    if plain.status:
        raise RuntimeError(f"The script of seed {seed} fails by itself:\n{plain.output}")
    found = dict(zip(faulty.findings, faulty.lines, strict=True))
    return {
        "seed": seed,
        "bug": bug,
        "found": found.get(bug) in culprits,
        "other findings": sorted(found.keys() - {bug}),
        "alarms": list(sound.findings),
        "unchanged": plain.output.splitlines()[-1] in sound.output.splitlines(),
        "fault": "A fault in the audit" in sound.output + faulty.output,
    }


def main(first: int, count: int) -> None:
    torch.set_num_threads(1)  # a fork of a process with OpenMP threads may hang
    for module in ("torch._dynamo", "torchbook.recipes.training.audit.observers"):
        importlib.import_module(module)
    gc.freeze()
    for seed in range(first, first + count):
        print(json.dumps(judge(seed)), flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
