"""What a page uses so that its checks can fail and stay out of the reader's way."""

from torchbook.inputs.example_data import stream_examples
from torchbook.inputs.model_spec import (
    InputError,
    call_spec,
    dynamic_axes,
    is_model_spec,
    load_pretrained,
)
from torchbook.page.evidence import quoted, raises, shows_error
from torchbook.page.gate import can_run
from torchbook.page.inputs import digits, load_image, load_model, output_folder
from torchbook.page.output import show_source, show_table
from torchbook.page.parameters import (
    check_parameters,
    choice,
    device,
    existing_folder,
    file,
    file_or_folder,
    flag,
    folder,
    integer,
    list_of,
    model,
    model_or_path,
    number,
    text,
)

__all__ = [
    "InputError",
    "call_spec",
    "can_run",
    "check_parameters",
    "choice",
    "device",
    "digits",
    "dynamic_axes",
    "existing_folder",
    "file",
    "file_or_folder",
    "flag",
    "folder",
    "integer",
    "is_model_spec",
    "list_of",
    "load_image",
    "load_model",
    "load_pretrained",
    "model",
    "model_or_path",
    "number",
    "output_folder",
    "quoted",
    "raises",
    "show_source",
    "show_table",
    "shows_error",
    "stream_examples",
    "text",
]
