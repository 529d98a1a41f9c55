"""Users' image files."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from torchbook.inputs.model_spec import InputError

if TYPE_CHECKING:
    from PIL.Image import Image as Picture


def images_in(folder: Path) -> Iterator[Path]:
    """In subfolders too, linked or not, but for hidden ones. Each folder is read once."""
    from PIL import Image

    readable = {end for end, kind in Image.registered_extensions().items() if kind in Image.OPEN}
    waiting, seen = [folder], {folder.resolve()}
    for parent in waiting:
        for path in sorted(parent.glob("[!.]*")):
            if not path.is_dir():
                yield from [path] * (path.suffix.lower() in readable)
            elif path.resolve() not in seen:
                seen.add(path.resolve())
                waiting.append(path)


def open_image(file: Path) -> "Picture":
    """The image as a viewer shows it: upright, on white, and in RGB."""
    from torchbook.recipes.environment import saved_files

    try:
        image: Picture = saved_files.open_image(file)
    except ValueError as error:
        raise InputError(str(error)) from None
    return image
