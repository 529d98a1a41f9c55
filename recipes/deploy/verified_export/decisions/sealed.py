"""Learn whether the model reads an array that it takes out of the graph, or only stores it."""

from typing import Any


class Opened(BaseException):
    """The `Sealed` array of a line was read. It is no Exception, so the model lets it pass."""


class _Discarded:
    """An exporter inspects what the model stored, and that is no reading by the model."""


class Sealed:
    """Stands in for an array that the model may only pass on and store, such as one for a plot."""

    def __init__(self, site: tuple[str, int]) -> None:
        self.made_at = site

    def discard_seal(self) -> None:
        self.__class__ = _Discarded  # type: ignore[assignment]

    def _derive(self, *args: Any, **named: Any) -> "Sealed":
        return self

    def _open(self, *args: Any, **named: Any) -> Any:
        raise Opened(self.made_at)

    def __getattr__(self, name: str) -> Any:
        return self._open() if name.startswith("__") else self

    def __format__(self, spec: str) -> str:
        return "..."

    __call__ = __getitem__ = __add__ = __sub__ = __mul__ = __truediv__ = __neg__ = _derive
    __bool__ = __int__ = __float__ = __index__ = __len__ = __iter__ = __array__ = _open
    __eq__ = __hash__ = __contains__ = _open
