"""Weights that are not the ones that the program believes it has loaded or kept."""

from collections.abc import Iterator

from ..ledger import Ledger
from ..ledger.facts import LiveState, PartialLoad
from .rule import Claim, at, rule, without

_NO_LOAD = without("load_state_dict", "The run loads no state_dict.", first=lambda _: None)


@rule(
    "nothing-loaded",
    fix="Rename the keys to the model's own, and check what load_state_dict returns.",
    topic="partial_load",
    sources="checkpoints",
    lacks=_NO_LOAD,
)
def nothing_loaded(ledger: Ledger) -> Iterator[Claim]:
    """No key matches, or most miss by a prefix. A second try, or a missing head, is left alone."""
    for fact in ledger.facts(PartialLoad):
        unused, unfilled = fact.example
        has = f"has `{unused}`" if unused else "is empty"
        yield Claim(
            fact.place,
            f"{fact.loaded} of {fact.given} tensors were loaded into {fact.kind}, and strict=False "
            f"hid it. The state_dict {has} where the model wants `{unfilled}`.",
        )


@rule(
    "state-dict-not-copied",
    fix="Keep copy.deepcopy(model.state_dict()), or save it to a file at once.",
    sources="checkpoints",
    lacks=_NO_LOAD,
)
def alias(ledger: Ledger) -> Iterator[Claim]:
    """A state_dict that shares its memory with the weights is used after further steps."""
    for fact in ledger.facts(LiveState):
        yield Claim(
            fact.place,
            f"This state_dict shares its memory with the model. When it was {fact.use}"
            f"{at(fact.used_at)}, {fact.steps} steps later, it held the latest weights.",
        )
