"""The ways to trace a model, from the most ambitious to the plainest."""

from collections.abc import Iterator
from dataclasses import replace

from ...compare_models import Probe
from ...onnx_export import Exporter
from ..decisions.deciding import Setting
from ..decisions.evidence import idle_skips
from ..decisions.records import Ending
from ..decisions.rehearsals import Rehearsals
from ..trials import Trials


def settings_to_try(
    trials: Trials, eager: Rehearsals, exporter: Exporter, at: Probe
) -> Iterator[tuple[Setting, bool]]:
    """Each setting, and whether to trace under a watch. Ask for the next once one has failed."""
    run, shared = eager.run(at), eager.setting
    decides = any(one.is_own for one in run.decisions)
    if exporter == "dynamo" and not decides:
        known = len(shared.namespaces)
        yield shared, False
        if len(shared.namespaces) == known and not shared.is_own:
            return
    if run.ending is Ending.RETURNED:
        if skips := idle_skips(trials, eager, at):
            yield replace(shared, skips=skips), True
        yield replace(shared), True
    had_stand_ins = shared.namespaces or shared.opened or run.ending is not Ending.RETURNED
    if had_stand_ins and (decides or exporter == "legacy"):
        yield Setting(stands_in=False), True
