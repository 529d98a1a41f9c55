"""Records about the program's objects, which neither mark them nor keep them alive."""

import weakref
from collections.abc import Iterator
from typing import Any, ClassVar, Generic, TypeVar

Record = TypeVar("Record")


class ByIdentity(Generic[Record]):
    """Like torch's WeakIdKeyDictionary, but a look-up is cheap enough for every operator."""

    every: ClassVar["weakref.WeakSet[ByIdentity[Any]]"] = weakref.WeakSet()

    def __init__(self) -> None:
        self.every.add(self)
        self._entries: dict[int, tuple[weakref.ref[Any], Record]] = {}

    @classmethod
    def forget_everything(cls) -> None:
        for table in cls.every:
            table._entries.clear()

    def __bool__(self) -> bool:
        return bool(self._entries)

    def get(self, thing: object) -> Record | None:
        entry = self._entries.get(id(thing))
        return entry[1] if entry else None

    def set(self, thing: object, record: Record) -> Record:
        entries, key = self._entries, id(thing)
        entries[key] = weakref.ref(thing, lambda _: entries.pop(key, None)), record
        return record

    def pop(self, thing: object) -> Record | None:
        entry = self._entries.pop(id(thing), None)
        return entry[1] if entry else None

    def items(self) -> Iterator[tuple[Any, Record]]:
        for ref, record in list(self._entries.values()):
            if (thing := ref()) is not None:
                yield thing, record
