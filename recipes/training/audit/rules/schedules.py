"""The learning rate's history, against the count of steps and epochs."""

import math
from collections.abc import Iterator

from ..ledger import Ledger, Optimizer, Schedule
from ..ledger.facts import Resumed
from .rule import Claim, at, named, rule, without_steps

_MEANT_TO_RETURN = ("CosineAnnealingWarmRestarts", "CyclicLR", "OneCycleLR")


def _without_schedule(ledger: Ledger) -> str | None:
    has_one = any(optimizer.schedules for optimizer in ledger.optimizers)
    return without_steps(ledger) or (None if has_one else "The run has no torch.optim scheduler.")


def _epochs(optimizer: Optimizer) -> int:
    """By the loader, or else by how often each sample came back. It is 0 if neither tells."""
    repeats = max((model.repeats_of_data for model in optimizer.models), default=0)
    return optimizer.epochs or (round(repeats) if repeats > 1.5 else 0)


def _the(schedule: Schedule) -> str:
    settings = ", ".join(f"{name} {value}" for name, value in schedule.settings.items())
    return f"The {schedule.kind}{at(schedule.made)}" + f" ({settings})" * bool(settings)


@rule(
    "scheduler-never-stepped",
    fix="Call scheduler.step() after each epoch, or after each step if its settings count steps.",
    sources="schedules loaders samples",
    lacks=_without_schedule,
)
def idle(ledger: Ledger) -> Iterator[Claim]:
    """The rate never changes, or a schedule for each step is stepped for each epoch.

    A `step` that is written and was not reached may wait for a later epoch, and is a note.
    """
    for optimizer in (one for one in ledger.optimizers if one.schedules):
        schedule, steps = optimizer.schedules[-1], optimizer.steps
        total = schedule.length
        turns = {(one.turns, one.last_turn) for one in optimizer.schedules}
        if turns <= {(0, 0), (1, steps)}:  # never, or once after the last step
            has_epochs = _epochs(optimizer) >= 2
            is_long = has_epochs or (not optimizer.epochs and steps >= 20)
            is_late = ledger.finished or optimizer.epochs > 2
            is_missing = has_epochs if schedule.turns else not schedule.step_is_written
            if is_long and not optimizer.rate_changed:
                yield Claim(
                    schedule.made or schedule.stepped_at,
                    f"{_the(schedule)} was never stepped between two of the {steps} steps"
                    f"{at(optimizer.stepped_at)}, so the rate stayed at {optimizer.rate:.3g}.",
                    sure=is_late and is_missing,
                )
        elif (
            0.9 * total <= steps <= 1.1 * total
            and 2 <= schedule.turns == _epochs(optimizer) <= total / 4
        ):
            yield Claim(
                schedule.stepped_at,
                f"{_the(schedule)} was stepped {schedule.turns} times in {steps} steps, and was "
                f"made for {total}. So the rate is still {optimizer.rate:.3g}.",
                sure=ledger.finished,
            )


def _is_over(optimizer: Optimizer) -> bool:
    is_early = 0 < optimizer.low_since <= optimizer.steps / 4
    return is_early and optimizer.rate < 1e-6 * optimizer.peak_rate


def _runs_out(optimizer: Optimizer, schedule: Schedule, epochs: int) -> tuple[str, bool] | None:
    """What shows that the settings count epochs, and whether nothing else explains it."""
    steps, per_epoch = optimizer.steps, optimizer.steps / epochs
    if period := schedule.settings.get("T_max"):
        is_cycle = period != epochs and per_epoch / 2 - 1 < period < per_epoch + 1
        is_short = period < per_epoch or abs(period - epochs) <= 1
        said = f"the rate fell and rose again {steps // (2 * period)} times"
        return (
            (said, is_short and not is_cycle)
            if steps >= period * (3 if epochs > 1 else 10)
            else None
        )
    horizon = max(schedule.settings.values(), default=0)
    if 0 < optimizer.low_since <= steps / 2 and horizon <= max(per_epoch, epochs):
        fell = f"the rate fell from {optimizer.peak_rate:.3g} to under a hundredth of that"
        counts_epochs = epochs > 1 and (schedule.kind != "LambdaLR" or schedule.counts_epochs)
        said = f"{fell} by step {optimizer.low_since}, and is now {optimizer.rate:.3g}"
        return said, counts_epochs or _is_over(optimizer)
    if "last milestone" in schedule.settings and horizon <= min(epochs, steps / 4):
        return f"the last milestone was passed at step {horizon}", True
    return None


@rule(
    "scheduler-stepped-per-batch",
    fix="Call scheduler.step() once for each epoch, or give the scheduler its settings in steps.",
    sources="schedules loaders samples",
    lacks=_without_schedule,
)
def hasty(ledger: Ledger) -> Iterator[Claim]:
    """A schedule that is stepped on each batch runs out early. Restarts and cycles are meant."""
    for optimizer in ledger.optimizers:
        epochs, steps = _epochs(optimizer), optimizer.steps
        is_alone = len(optimizer.schedules) == 1  # or the fall may be another's
        has_batches = epochs > 0 and steps >= max(3 * epochs, 16)
        for schedule in optimizer.schedules if is_alone and has_batches else []:
            is_per_batch = schedule.turns >= 0.9 * steps and schedule.kind not in _MEANT_TO_RETURN
            if is_per_batch and (evidence := _runs_out(optimizer, schedule, epochs)):
                said, is_sure = evidence
                is_late = ledger.finished or _is_over(optimizer) or steps >= 1000
                yield Claim(
                    schedule.stepped_at,
                    f"{_the(schedule)} was stepped {schedule.turns} times in {epochs} "
                    f"epoch{'s' * (epochs > 1)}: {said}.",
                    sure=is_sure and is_late,
                )


def _goes_on(schedule: Schedule, fact: Resumed) -> bool:
    """An exponential decay has no memory, and a lambda may have been given the offset."""
    is_offset = math.isclose(schedule.first_rate, fact.saved_rate, rel_tol=0.05)
    return schedule.kind == "ExponentialLR" or (schedule.kind == "LambdaLR" and is_offset)


@rule(
    "scheduler-not-restored",
    fix="Save scheduler.state_dict() with the checkpoint, and load it when you resume.",
    topic="reproducibility",
    sources="schedules",
    lacks=_without_schedule,
)
def restarted(ledger: Ledger) -> Iterator[Claim]:
    """An optimiser comes back from a scheduled run, and its scheduler begins at 0."""
    for fact in ledger.facts(Resumed):
        schedules = fact.optimizer.schedules
        if schedules and all(one.start == 0 and not _goes_on(one, fact) for one in schedules):
            yield Claim(
                fact.place,
                f"This restores {named(fact.optimizer)} from a run whose schedule had gone from "
                f"{fact.initial_rate:.3g} to {fact.saved_rate:.3g}. {_the(schedules[-1])} begins "
                "again at 0.",
            )
