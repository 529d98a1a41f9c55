"""`state_dict`, `load_state_dict` and `torch.save`, as the user's own code calls them."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..ledger import Layer, Optimizer
from ..ledger.facts import LiveState, PartialLoad
from ..places import Place, caller_file, here, is_users
from ..purpose import call_text, names_assigned
from ..tensors import tensors_in, values_of
from ..watch import Observation
from .identity import ByIdentity
from .scene import Scene


class _Taken(NamedTuple):
    place: Place | None
    steps: dict[Optimizer, int]
    is_named_best: bool

    def steps_since(self) -> int:
        return max((one.steps - steps for one, steps in self.steps.items()), default=0)


def _address(tensor: Any) -> int | None:
    values = values_of(tensor) if isinstance(tensor, Tensor) else None
    return None if values is None else values.data_ptr()


def _differ_by_a_prefix(one: str, other: str) -> bool:
    return one.endswith(f".{other}") or other.endswith(f".{one}")


class Checkpoints:
    def __init__(self, scene: Scene) -> None:
        self.scene = scene
        self.taken: ByIdentity[_Taken] = ByIdentity()
        """For the first trained tensor of each `state_dict`."""
        self.last_taken: ByIdentity[_Taken] = ByIdentity()
        self.times_taken: Counter[Place | None] = Counter()
        self.failed: dict[Layer, tuple[PartialLoad, int]] = {}
        self.used_keys: set[int] = set()
        scene.watch.wrap(nn.Module, "state_dict", "checkpoints", self._take)
        scene.watch.wrap(nn.Module, "load_state_dict", "checkpoints", self._load)
        scene.watch.wrap(torch, "save", "checkpoints", self._save)
        scene.on("stepped", "checkpoints", lambda *_: self._enter_failures())
        scene.on("end", "checkpoints", self._enter_failures)

    def _take(self, module: nn.Module, *args: Any, **kwargs: Any) -> Observation:
        state = yield
        if not is_users(caller_file()):
            return
        for name, tensor in module.named_parameters():
            weight = self.scene.weights.get(tensor)
            if weight and weight.holders and tensor.requires_grad and name in state:
                is_best = any("best" in word.lower() for word in names_assigned())
                taken = _Taken(here(), {one: one.steps for one in weight.holders}, is_best)
                self.times_taken[taken.place] += 1
                self.last_taken.set(module, self.taken.set(state[name], taken))
                break

    def _stale(self, state: Any) -> _Taken | None:
        taken = next(filter(None, map(self.taken.get, tensors_in(state, 4))), None)
        return taken if taken and taken.steps_since() else None

    def _save(self, obj: Any, *args: Any, **kwargs: Any) -> Observation:
        # One live dict, made once and saved after each epoch, is a sound way to save the latest.
        taken = self._stale(obj) if self.taken else None
        if taken and (taken.is_named_best or "best" in call_text().lower()):
            self.scene.ledger.enter(LiveState(taken.place, here(), "saved", taken.steps_since()))
        yield

    def _load(
        self,
        module: nn.Module,
        state_dict: Mapping[str, Any],
        strict: bool = True,
        *_: Any,
        **__: Any,
    ) -> Observation:
        scene, is_users_call = self.scene, is_users(caller_file())
        scene.ledger.seen.add("load_state_dict")
        own = {n: _address(p) for n, p in module.named_parameters() if not nn.parameter.is_lazy(p)}
        is_live = any(own.values()) and all(
            _address(state_dict.get(n)) == a for n, a in own.items()
        )
        taken = self._stale(state_dict) or self.last_taken.get(module)
        if is_live and is_users_call and taken and taken.steps_since():
            scene.ledger.enter(LiveState(taken.place, here(), "loaded", taken.steps_since()))
            scene.has_news = True
        missing, unexpected = yield
        for name, inner in module.named_modules():
            keys = (f"{name}.{key}".lstrip(".") for key in inner._parameters)
            if not is_users_call or any(key in state_dict for key in keys):
                scene.layer(inner).is_fresh = False
        if is_users_call:
            self._count_keys(module, list(state_dict), missing, unexpected)

    def _count_keys(
        self, module: nn.Module, given: list[str], missing: list[str], unexpected: list[str]
    ) -> None:
        layer, keys, loaded = (
            self.scene.layer(module),
            hash(tuple(given)),
            len(given) - len(unexpected),
        )
        pairs = [
            (a, b) for a in unexpected[:200] for b in missing[:2000] if _differ_by_a_prefix(a, b)
        ]
        renamed = len({first for first, _ in pairs})
        if missing and (not loaded or renamed > max(loaded, min(len(unexpected), 200) / 2)):
            example = next(iter(pairs), (next(iter(unexpected), ""), missing[0]))
            fact = PartialLoad(here(), layer.kind, len(given), loaded, example)
            self.failed[layer] = fact, keys
        else:  # a second try with other keys, or another module that the same file was meant for
            self.failed.pop(layer, None)
            for other in [one for one, (_, tried) in self.failed.items() if tried == keys]:
                del self.failed[other]
            self.used_keys = {keys}

    def _enter_failures(self) -> None:
        while self.failed:
            fact, keys = self.failed.popitem()[1]
            if keys not in self.used_keys:
                self.scene.ledger.enter(fact)
                self.scene.has_news = True
