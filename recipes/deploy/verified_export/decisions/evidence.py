"""What the eager model shows about a decision when it is forced the other way."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence

import torch

from ...compare_models import Close, Kind, OnnxFile, Probe, verify
from ..trials import Trials
from .paths import Path
from .records import Asked, Comparing, Decision, Ending, Run, Script
from .rehearsals import Rehearsals

_IDLE_PROBES, _ENOUGH_TAKERS, _FORCED_PROBES = 3, 3, 24
_SAME = Close(1e-6)


def _is_fair(eager: Rehearsals, path: Path, probe: Probe, is_taken: bool) -> bool:
    """Whether the model has a sound answer on `probe` when it is held to `path`.

    Forcing does not fill an empty selection, nor make a logarithm's input positive.
    """
    run = eager.run(probe, path.script)
    if run.ending is not Ending.RETURNED or not run.follows(path.script):
        return False
    for decision in (one for one in run.decisions if one.is_forced):
        is_empty = decision.if_empty is not None and decision.answer != decision.if_empty
        if (is_empty and decision.by_count) or (is_taken and (is_empty or decision.by_count)):
            return False
    return all(one.isfinite().all() for one in eager.forced(path.script)(probe.make()).values())


def holds_when_forced(
    trials: Trials,
    eager: Rehearsals,
    path: Path,
    takers: Sequence[Probe],
    file: Callable[[], OnnxFile],
) -> bool:
    """Whether a path's trace matches the model that is held to it, where its `takers` show little.

    Those are the probes whose own values take the path. Rare values come at one size only.
    """
    sizes = {tuple(probe.sizes.values()) for probe in takers}
    if len(takers) >= _ENOUGH_TAKERS and (len(sizes) >= _ENOUGH_TAKERS or not path.at.sizes):
        return True
    among = [p for p in trials.probes if not takers or p.kind in (None, Kind.LIKE)]
    among = [p for p in among if all(one.holds(p.sizes) for one in path.assumed if one.is_own)]
    count = _FORCED_PROBES // 4 if takers else _FORCED_PROBES
    probes = [
        p for p in among[:: len(among) // count + 1] if _is_fair(eager, path, p, bool(takers))
    ]
    if not probes:
        return bool(takers)
    return not verify(eager.forced(path.script), file(), probes).failures


def _changes_nothing(trials: Trials, eager: Rehearsals, probe: Probe, script: Script) -> bool:
    """Whether forcing `script` leaves the outputs alone, and would for any values.

    Smooth steps that agree on random values agree on all. A step that compares need not.
    """

    def comparisons(run: Run) -> Counter[Comparing]:
        empty = {one.selection for one in run.decisions if one.key in script} - {None}
        others = (one for one in run.comparisons.elements() if one.selection not in empty)
        return Counter(one._replace(selection=None) for one in others)

    natural, forced, inputs = eager.run(probe), eager.run(probe, script), probe.make()
    return (
        forced.ending is Ending.RETURNED
        and forced.answers == natural.answers | script
        and comparisons(natural) == comparisons(forced)
        and not _SAME(trials.eager(inputs), eager.forced(script)(inputs), ()).fault
    )


def idle_skips(trials: Trials, eager: Rehearsals, at: Probe) -> set[tuple[str, int]]:
    """The lines that ask whether a selection is empty, only to skip the work on it."""
    skips = set()
    for site in {one.key[:2] for one in eager.run(at).decisions if one.if_empty is not None}:
        cases = []
        for probe in trials.probes:
            here = (one for one in eager.run(probe).decisions if one.key[:2] == site)
            if idle := {one.key: 1 - one.answer for one in here if one.answer == one.if_empty}:
                cases.append((probe, idle))
        # Zeros would hide work that scales the other rows.
        cases.sort(key=lambda case: not all(map(torch.any, case[0].make().values())))
        if cases and all(_changes_nothing(trials, eager, *one) for one in cases[:_IDLE_PROBES]):
            skips.add(site)
    return skips


def unexported_decision(
    trials: Trials,
    eager: Rehearsals,
    at: Probe,
    paths: Sequence[Path],
    skips: Collection[tuple[str, int]],
) -> Decision | None:
    """A branch that the user's code takes only when it is not being exported, and that matters."""
    traced = {one.key[:2] for path in paths for one in path.decisions} | {*skips}
    before: Script = {}
    for decision in eager.run(at).decisions:
        if decision.is_own and decision.asked is Asked.TRUTH and decision.key[:2] not in traced:
            other = {decision.key: 1 - decision.answer}
            is_check = eager.run(at, other).ending is Ending.RAISED
            is_probed = is_check or any(eager.taking(before | other, trials.probes))
            if not is_probed and not _changes_nothing(trials, eager, at, other):
                return decision
        before[decision.key] = decision.answer
    return None
