"""Users' image files."""

import warnings
from pathlib import Path
from typing import TYPE_CHECKING

from torchbook.inputs.model_spec import InputError

if TYPE_CHECKING:
    from PIL.Image import Image as Picture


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
