"""The order of the training data, and what reading it does."""

from collections.abc import Iterator
from itertools import combinations, pairwise

from ..ledger import Epoch, Ledger, Loader
from ..ledger.facts import Duplicated, EditedStore, SortedTargets
from .rule import Claim, at, rule, without_steps

_SOURCES = "loaders fetches"


def training_loaders(ledger: Ledger) -> Iterator[Loader]:
    for loader in ledger.loaders:
        sites = [site for _, site in ledger.sites() if site.loader is loader]
        has_steps = any(epoch.steps >= 2 for epoch in loader.epochs)
        if has_steps and (not sites or any(site.backpropagated for site in sites)):
            yield loader


def without_loader(ledger: Ledger) -> str | None:
    has_one = any(training_loaders(ledger))
    return without_steps(ledger) or (None if has_one else "No DataLoader fed the steps.")


def _without_epochs(ledger: Ledger) -> str | None:
    has_two = any(len(loader.epochs) > 1 for loader in training_loaders(ledger))
    return without_loader(ledger) or (None if has_two else "The run had only one epoch.")


def _without_workers(ledger: Ledger) -> str | None:
    has_one = any(loader.workers for loader in ledger.loaders)
    return None if has_one else "No DataLoader has workers."


def _sorted(runs: dict[int, int], batches: int) -> str | None:
    total = sum(runs.values())
    if len(runs) < 2 or batches < 4 or total < 5 * len(runs) or sorted(runs.values())[-2] < 5:
        return None
    shown = ", then ".join(f"{count} of class {label}" for label, count in list(runs.items())[:3])
    rest = ", and so on" * (len(runs) > 3)
    return f"{total:,} labels came in {len(runs)} unbroken runs: {shown}{rest}"


@rule(
    "data-sorted-by-class",
    fix="Pass shuffle=True to the training DataLoader, or draw a new permutation for each epoch.",
    topic="dataloader",
    sources=f"{_SOURCES} targets",
    lacks=without_steps,
)
def class_sorted(ledger: Ledger) -> Iterator[Claim]:
    """No class comes back once the next has begun. In a sequence, labels come and go."""
    for loader in training_loaders(ledger):
        epoch, labels = loader.epochs[0], loader.epochs[0].labels
        is_target = loader.labels_are_targets or "a stock loss" not in ledger.seen
        is_target &= not loader.has_other_targets
        is_chosen = loader.sampler not in ("SequentialSampler", "_InfiniteConstantSampler")
        if not labels.ended and is_target and (runs := _sorted(labels.runs, labels.batches)):
            is_plain = not is_chosen or epoch.first_indices == sorted(epoch.first_indices)
            yield Claim(
                loader.made,
                f"In the first epoch{at(loader.looped_at)}, {runs}.",
                sure=is_plain and (epoch.is_over or len(labels.runs) > 3),
            )
    for fact in ledger.facts(SortedTargets):
        if runs := _sorted(fact.runs, fact.batches):
            is_whole = ledger.finished or fact.batches < ledger.passes - 1
            yield Claim(
                fact.place, f"In the first steps, {runs}.", sure=is_whole and not ledger.loaders
            )


def _same_order(one: Epoch, other: Epoch) -> bool:
    is_one_run = one.optimizer is other.optimizer and min(one.steps, other.steps) >= 2
    return is_one_run and len(one.first_indices) >= 12 and one.first_indices == other.first_indices


@rule(
    "same-order-each-epoch",
    fix="Shuffle anew for each epoch: call sampler.set_epoch(epoch), and seed only once.",
    topic="dataloader",
    sources=_SOURCES,
    lacks=_without_epochs,
    follows_from=("data-sorted-by-class",),
)
def same_order(ledger: Ledger) -> Iterator[Claim]:
    """A sampler that shuffles gives one order twice. A loader that does not shuffle is a note."""
    for loader in training_loaders(ledger):
        for one, other in pairwise(loader.epochs):
            if _same_order(one, other):
                start = ", ".join(map(str, one.first_indices[:4]))
                why = f"Its {loader.sampler} does not shuffle."
                if is_stuck := one.sampler_epoch is not None:
                    why = f"Its {loader.sampler} was at epoch {other.sampler_epoch} both times."
                elif is_stuck := loader.shuffles:
                    why = f"Its {loader.sampler} got the same seed both times."
                yield Claim(
                    loader.made,
                    f"Two epochs{at(loader.looped_at)} had the same batches, beginning with "
                    f"samples {start}. {why}",
                    sure=is_stuck,
                )


@rule(
    "workers-repeat-samples",
    fix="In __iter__, read get_worker_info() and yield only that worker's share.",
    topic="dataloader",
    sources=_SOURCES,
    lacks=_without_workers,
)
def unsharded(ledger: Ledger) -> Iterator[Claim]:
    """Each worker of an IterableDataset delivers the same samples."""
    for fact in ledger.facts(Duplicated):
        yield Claim(
            fact.place,
            f"Of {fact.samples:,} samples that this loader delivered{at(fact.loader.looped_at)}, "
            f"only {fact.distinct:,} were different. Each of its {fact.loader.workers} workers "
            "yields the whole stream.",
        )


@rule(
    "workers-repeat-random-numbers",
    fix="Draw from torch's generator, or seed yours in each worker from get_worker_info().seed.",
    topic="dataloader",
    sources=_SOURCES,
    lacks=_without_workers,
    follows_from=("same-order-each-epoch",),
)
def shared_generator(ledger: Ledger) -> Iterator[Claim]:
    """A generator that samples draw from reaches one state in two workers, or in two epochs."""
    for loader in training_loaders(ledger):
        streams = [(epoch, *stream) for epoch in loader.epochs for stream in epoch.streams]
        for (one, worker, *state), (other, rival, *same) in combinations(streams, 2):
            if state == same and one.optimizer is other.optimizer:
                where = f"workers {worker} and {rival}" if one is other else "two epochs"
                yield Claim(
                    loader.made,
                    f"Reading samples draws from {state[0]}, which was in the same state after "
                    f"the first batch in {where}. So the augmentations repeat.",
                )
                break


@rule(
    "getitem-edits-store",
    fix="Change a copy of the stored sample: write x = x - mean, and not x -= mean.",
    topic="expand_and_views",
    sources=_SOURCES,
    lacks=_without_epochs,
)
def edited_store(ledger: Ledger) -> Iterator[Claim]:
    """A stored sample changes at its first reading and at its second. A cache is filled once."""
    for fact in ledger.facts(EditedStore):
        yield Claim(
            fact.place,
            f"Each of two readings of a sample changed its entry in the dataset's `{fact.store}`. "
            "So every epoch starts from what the one before has left.",
            about=fact.store,
        )
