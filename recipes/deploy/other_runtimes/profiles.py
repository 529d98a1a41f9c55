"""The sizes that a TensorRT engine is built for. It refuses every other."""

from collections.abc import Mapping, Sequence

from ..onnx_inspect import Value

Shape = Sequence[int]
Ranges = Mapping[str, tuple[int, int]]


def profile_of(
    inputs: Sequence[Value], tried: Sequence[Sequence[Shape]], ranges: Ranges
) -> dict[str, tuple[Shape, Shape, Shape]]:
    """Each input's least, usual and greatest shape, which cover `ranges` and all that is tried."""
    free = {axis for value in inputs for axis in value.shape or () if isinstance(axis, str)}
    for axis, (least, greatest) in ranges.items():
        if axis not in free:
            raise ValueError(f"{axis!r} is no free axis. The free ones are {sorted(free)}.")
        if not 0 <= least <= greatest:
            raise ValueError(f"The range of {axis!r} must be (least, greatest), from 0 up.")
    profile: dict[str, tuple[Shape, Shape, Shape]] = {}
    for value, shapes in zip(inputs, zip(*tried, strict=True), strict=True):
        sizes = [list(one) for one in zip(*shapes, strict=True)]
        for seen, name in zip(sizes, value.shape or (), strict=False):
            seen += ranges.get(str(name), ())
        profile[value.name] = (tuple(map(min, sizes)), tuple(shapes[0]), tuple(map(max, sizes)))
    return profile
