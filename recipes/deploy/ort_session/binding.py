"""Run on PyTorch's own memory, with no copy in or out on the same device."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import onnx

from ..onnx_inspect import Value
from .feeds import FeedError, is_tensor

if TYPE_CHECKING:
    from torch import Tensor

_ELEMENT_TYPES = {name.lower(): number for name, number in onnx.TensorProto.DataType.items()}
_ELEMENT_TYPES |= {"float32": onnx.TensorProto.FLOAT, "float64": onnx.TensorProto.DOUBLE}


def dtype_of(tensor: "Tensor") -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _place(tensor: "Tensor") -> tuple[str, int, int, tuple[int, ...], int]:
    device, element_type = tensor.device, _ELEMENT_TYPES[dtype_of(tensor)]
    return device.type, device.index or 0, element_type, tuple(tensor.shape), tensor.data_ptr()


class Binding:
    """Write into `inputs`, call `run`, read `outputs`. Each run overwrites the same outputs.

    `Session.bind` makes these. Raises FeedError for a tensor that is empty, not contiguous or on
    another device.
    """

    def __init__(
        self, session: Any, inputs: Mapping[str, "Tensor"], outputs: Sequence[Value], device: str
    ) -> None:
        import torch

        self._session, self._binding = session, session.io_binding()
        self._device = torch.device(device)
        # These views keep the memory alive, whatever becomes of the caller's tensors.
        self.inputs = {name: tensor.detach() for name, tensor in inputs.items()}
        for name, tensor in self.inputs.items():
            if tensor.device != self._device:
                raise FeedError(f"{name!r} is on {tensor.device}, and the session on {device}.")
            if not tensor.is_contiguous() or not tensor.numel():
                raise FeedError(
                    f"{name!r} must be contiguous and not empty: it is bound by address."
                )
        self._places = {name: _place(tensor) for name, tensor in self.inputs.items()}
        self._bind_inputs()
        # An input that is read on another device, such as a shape, is copied as it is bound.
        self._may_copy = session.get_providers() != ["CPUExecutionProvider"]
        for value in outputs:
            if not is_tensor(value) or not hasattr(torch, value.dtype):
                raise FeedError(f"The output {value} cannot be a PyTorch tensor. Use run.")
            self._binding.bind_output(value.name, self._device.type, self._device.index or 0)

        self.outputs: list[Tensor] = []
        self.run()  # only a run tells the outputs' shapes
        shapes = [result.shape() for result in self._binding.get_outputs()]
        for value, shape in zip(outputs, shapes, strict=True):
            self.outputs.append(
                torch.empty(shape, dtype=getattr(torch, value.dtype), device=device)
            )
            if self.outputs[-1].numel():
                self._binding.bind_output(value.name, *_place(self.outputs[-1]))
        self.run()

    def _bind_inputs(self) -> None:
        for name, place in self._places.items():
            self._binding.bind_input(name, *place)

    def run(self) -> list["Tensor"]:
        """Run on what `inputs` hold now, and return `outputs`, in the file's order."""
        if self._device.type == "cuda":
            import torch

            # ONNX Runtime has a stream of its own, and would not wait for PyTorch's writes.
            torch.cuda.current_stream(self._device).synchronize()
        if self._may_copy:
            self._bind_inputs()
            self._binding.synchronize_inputs()
        self._session.run_with_iobinding(self._binding)
        return self.outputs
