"""The spread of a model's inputs, in training and in evaluation."""

from collections.abc import Iterator

from ..ledger import Ledger, Model, Site
from ..ledger.data import Spread
from .rule import Claim, at, rule, without_steps
from .splits import evaluations, place_of


def _gap(training: Spread, other: Spread) -> tuple[float, float]:
    """The ratio of the deviations, and the distance of the means in the larger of them."""
    low, high = sorted([training.deviation, other.deviation])
    return high / low, abs(training.mean - other.mean) / high


def _is_far(training: Spread, other: Spread) -> bool:
    if not (training.deviation and other.deviation):
        return True
    ratio, shift = _gap(training, other)
    if len(training.shape) == 3:  # images, whose spread a split hardly changes
        return ratio >= 3 or (ratio >= 1.8 and shift >= 0.15) or shift >= 1.5
    if len(training.shape) == 2:  # a series may have a trend
        return ratio >= 30
    is_standardised = abs(training.mean) < 1 and training.deviation < 2
    grows = is_standardised and other.deviation > training.deviation
    return ratio >= (4 if grows else 12) or (is_standardised and shift >= 6)


def _differ(training: Site, other: Site) -> bool:
    return _is_far(training.spread, other.spread) and _is_far(training.core, other.core)


def _were_delivered_alike(*sites: Site) -> bool:
    """If so, the difference arises between the loader and the model."""
    spreads = [site.loader.spread for site in sites if site.loader and site.loader.spread.count]
    if len(spreads) < 2 or not all(one.deviation for one in spreads):
        return False
    ratio, shift = _gap(*spreads)
    return ratio < 1.5 and shift < 1


def _words(spread: Spread) -> str:
    return f"mean {spread.mean:.3g} and deviation {spread.deviation:.3g}"


def _is_measured(site: Site) -> bool:
    return site.spread.samples >= 16 and site.spread.count >= 200 and site.spread.deviation > 0


def _measured(ledger: Ledger) -> Iterator[tuple[Model, list[Site], list[Site]]]:
    """Each model with its training sites, and the evaluations whose inputs are of their kind."""
    for model in ledger.models:
        if trained := [site for site in model.sites.values() if site.steps and _is_measured(site)]:
            own = (site for one, site in evaluations(ledger) if one is model and _is_measured(site))
            channels = trained[0].spread.shape[:1]
            yield model, trained, [site for site in own if site.spread.shape[:1] == channels]


def _without_a_pair(ledger: Ledger) -> str | None:
    why = "No model was both trained and evaluated on real-valued inputs."
    return without_steps(ledger) or (None if any(one[2] for one in _measured(ledger)) else why)


@rule(
    "inputs-scaled-differently",
    fix="Scale the inputs exactly once, with the same function for training and for validation.",
    topic="preprocessing",
    sources="samples loaders operators",
    lacks=_without_a_pair,
    follows_from=("getitem-edits-store",),
)
def scaled(ledger: Ledger) -> Iterator[Claim]:
    """An evaluation's inputs have another spread than any in training.

    Beside an evaluation that matches, it may be a test of robustness. Without one that differs,
    images of an unusual range are a note.
    """
    for model, trained, sites in _measured(ledger):
        first = trained[0].spread
        far = [site for site in sites if all(_differ(one, site) for one in trained)]
        for site in (one for one in far if one.purpose or one.is_scored):
            is_late = ledger.finished or site.rounds > 1
            yield Claim(
                site.place if _were_delivered_alike(trained[0], site) else place_of(site),
                f"{model.name} was trained on inputs with {_words(first)}. Those that it is "
                f"evaluated on{at(site.place)} have {_words(site.spread)}.",
                sure=len(far) == len(sites) and is_late and bool(site.purpose or site.loader),
                about=model,
            )
        is_image = len(first.shape) == 3 and first.shape[0] in (1, 3) and first.low >= 0
        if is_image and not far and (first.high < 0.004 or 200 < first.high <= 255):
            yield Claim(
                place_of(trained[0]),
                f"The images that {model.name} is trained on range from {first.low:.3g} to "
                f"{first.high:.3g}, as if they were divided by 255 twice or not at all.",
                sure=False,
            )
