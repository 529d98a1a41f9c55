"""A transformers or timm model, from its name to a verified ONNX file.

    pretrained = load_pretrained("hf:sentence-transformers/all-MiniLM-L6-v2")
    print(export_pretrained(pretrained, "minilm"))

Vision and speech models need `photos` or `sounds` to make their examples from.
"""

from .axes import fitted_to_file
from .examples import TEXTS
from .exporting import export_pretrained
from .folders import publish_folder
from .loading import Pretrained, load_pretrained

__all__ = [
    "TEXTS",
    "Pretrained",
    "export_pretrained",
    "fitted_to_file",
    "load_pretrained",
    "publish_folder",
]
