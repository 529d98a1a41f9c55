"""Users' image files."""

import warnings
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
    import numpy as np
    from PIL import Image, ImageOps, UnidentifiedImageError

    try:
        with warnings.catch_warnings(action="ignore"), Image.open(file) as opened:
            image = ImageOps.exif_transpose(opened)
            image.load()
    except UnidentifiedImageError:
        raise InputError(f"{file} is not an image in a format that Pillow reads.") from None
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"{file} cannot be read as an image: {error}") from None
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips these at 255
        values = np.asarray(image, dtype=np.float64)
        top = 65535 if image.mode.startswith("I;16") else max(values.max(), 1)
        image = Image.fromarray((values.clip(0) / top * 255).round().astype(np.uint8))
    white = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
