"""Does B still compute what A does? For two models, two ONNX files, or one of each.

    comparison = compare_models(model, "model.onnx", examples=[x])
    print(comparison)

`verify(reference, candidate, probes, judge)` is the loop behind it. Exporting, simplifying and
converting all use that loop, and so can a comparison of your own.
"""

from .comparison import Comparison, Finding, compare_models
from .eager import Eager, plain_cond, shallow_twin
from .examples import split_example
from .file_probes import as_inputs, axes_of, file_probes, made_up_examples, types_of, unvaried_axes
from .free_axes import FreeAxes, find_axes
from .graphs import usage_of
from .judge import (
    OTHER_RUNTIMES_SLACK,
    UNWITNESSED,
    Close,
    Fault,
    Judge,
    Judgement,
    Measurement,
    Witness,
    bounds_of,
    is_weak,
)
from .locate import Layer, locate
from .loops import Feeds, Loop, carry
from .obstacles import differ, is_random, not_finite, require_values
from .onnx_file import HEAVY_FILE_BYTES, OnnxFile, RunError
from .paging import make_room, page_out
from .places import (
    Place,
    causes_of,
    current_place,
    in_model_code,
    is_users_file,
    place_of_error,
    place_of_lines,
)
from .probes import Probe, ProbeMaker, Ranges
from .recording import Recording, digest_of
from .signature import DynamicAxes, Signature, Sizes, Tensors, outputs_of, sizes_of
from .trees import Example, UnsupportedOutput, map_tensors, storage_of, tensors_in
from .values import Kind
from .verification import Outcome, Replayed, Result, Subject, Verification, replay, verify
from .weights import differing_weights, require_shown

__all__ = [
    "HEAVY_FILE_BYTES",
    "OTHER_RUNTIMES_SLACK",
    "UNWITNESSED",
    "Close",
    "Comparison",
    "DynamicAxes",
    "Eager",
    "Example",
    "Fault",
    "Feeds",
    "Finding",
    "FreeAxes",
    "Judge",
    "Judgement",
    "Kind",
    "Layer",
    "Loop",
    "Measurement",
    "OnnxFile",
    "Outcome",
    "Place",
    "Probe",
    "ProbeMaker",
    "Ranges",
    "Recording",
    "Replayed",
    "Result",
    "RunError",
    "Signature",
    "Sizes",
    "Subject",
    "Tensors",
    "UnsupportedOutput",
    "Verification",
    "Witness",
    "as_inputs",
    "axes_of",
    "bounds_of",
    "carry",
    "causes_of",
    "compare_models",
    "current_place",
    "differ",
    "differing_weights",
    "digest_of",
    "file_probes",
    "find_axes",
    "in_model_code",
    "is_random",
    "is_users_file",
    "is_weak",
    "locate",
    "made_up_examples",
    "make_room",
    "map_tensors",
    "not_finite",
    "outputs_of",
    "page_out",
    "place_of_error",
    "place_of_lines",
    "plain_cond",
    "replay",
    "require_shown",
    "require_values",
    "shallow_twin",
    "sizes_of",
    "split_example",
    "storage_of",
    "tensors_in",
    "types_of",
    "unvaried_axes",
    "usage_of",
    "verify",
]
