"""The learning rate's history, against the count of steps and epochs."""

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
        total = schedule.settings.get("total_steps", 0)
        if all(
            one.turns == 0 or (one.turns, one.last_turn) == (1, steps)
            for one in optimizer.schedules
        ):
            is_long = _epochs(optimizer) >= 2 or (not optimizer.epochs and steps >= 20)
            is_waiting = schedule.step_is_written and not schedule.turns
            if is_long and not optimizer.rate_changed:
                yield Claim(
                    schedule.made or schedule.stepped_at,
                    f"{_the(schedule)} was never stepped between two of the {steps} steps"
                    f"{at(optimizer.stepped_at)}, so the rate stayed at {optimizer.rate:.3g}.",
                    sure=not is_waiting
                    and (ledger.finished or optimizer.epochs > 2)
                    and bool(_epochs(optimizer) >= 2 or not schedule.turns),
                )
        elif steps >= total >= 4 * schedule.turns and abs(schedule.turns - optimizer.epochs) <= 1:
            yield Claim(
                schedule.stepped_at,
                f"{_the(schedule)} was stepped {schedule.turns} times in {steps} steps, so the "
                f"rate is {optimizer.rate:.3g} and far from the schedule's end.",
                sure=ledger.finished,
            )


def _runs_out(optimizer: Optimizer, schedule: Schedule, epochs: int) -> tuple[str, bool] | None:
    """What shows that the settings count epochs, and whether nothing else explains it."""
    steps, per_epoch = optimizer.steps, optimizer.steps / epochs
    if period := schedule.settings.get("T_max"):
        is_cycle = period != epochs and min(per_epoch % period, period % per_epoch) < 1
        if steps >= 3 * period:
            said = f"the rate fell and rose again {steps // (2 * period)} times"
            return said, not is_cycle and (period < per_epoch or abs(period - epochs) <= 1)
        return None
    horizon = max(schedule.settings.values(), default=0)
    if 0 < optimizer.low_since <= steps / 2 and horizon <= max(per_epoch, epochs):
        fell = f"the rate fell from {optimizer.peak_rate:.3g} to under a hundredth of that"
        return f"{fell} by step {optimizer.low_since}, and is now {optimizer.rate:.3g}", True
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
        for schedule in optimizer.schedules if epochs >= 2 and steps >= 3 * epochs else []:
            is_per_batch = schedule.turns >= 0.9 * steps and schedule.kind not in _MEANT_TO_RETURN
            if is_per_batch and (evidence := _runs_out(optimizer, schedule, epochs)):
                is_dead = (
                    optimizer.rate < 1e-6 * optimizer.peak_rate and "T_max" not in schedule.settings
                )
                yield Claim(
                    schedule.stepped_at,
                    f"{_the(schedule)} was stepped {schedule.turns} times in {epochs} epochs: "
                    f"{evidence[0]}.",
                    sure=evidence[1] and (ledger.finished or is_dead),
                )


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
        if schedules and all(one.start == 0 for one in schedules):
            yield Claim(
                fact.place,
                f"This restores {named(fact.optimizer)} from a run whose schedule had gone from "
                f"{fact.initial_rate:.3g} to {fact.saved_rate:.3g}. {_the(schedules[-1])} begins "
                "again at 0.",
            )
