"""Open a file on one provider, and run it."""

import os
from collections.abc import Mapping
from typing import Any

from ..onnx_inspect import refusal, summarize
from ..replay import CPU, start_session
from .binding import Binding, dtype_of
from .feeds import FeedError, as_array, by_name, check_layouts, is_tensor, layout_of
from .providers import ProviderError, failure_of, find_provider


class Session:
    """An ONNX file, opened on the provider that you ask for or not at all, with checked inputs.

    `provider` is "cpu", "cuda", "cuda:1", "tensorrt" or any other that ONNX Runtime knows.
    `threads` share one operator. With `cpu_nodes=False`, even single nodes may not be left to the
    CPU. `tie_axes` holds axes of one name to one size. `options` is a `SessionOptions`, which the
    other settings are added to.

    `raw` is the `InferenceSession`, and `summary` describes the file. Raises ProviderError rather
    than fall back to the CPU, OnnxFileError for a bad file, and ValueError for fewer than one
    thread.
    """

    def __init__(
        self,
        file: str | os.PathLike[str],
        provider: str = "cpu",
        *,
        threads: int | None = None,
        cpu_nodes: bool = True,
        tie_axes: bool = True,
        options: Any = None,
        provider_options: Mapping[str, Any] | None = None,
    ) -> None:
        if threads is not None and threads < 1:
            raise ValueError(f"threads must be 1 or more, not {threads}.")
        self.summary = summarize(file).require_usable()
        self._provider = find_provider(provider, provider_options)
        settings: dict[str, Any] = {"intra_op_num_threads": threads} if threads else {}
        if not cpu_nodes and self._provider.name != CPU:
            settings["config"] = {"session.disable_cpu_ep_fallback": 1}
        self.raw = self._open(options=options, **settings)
        self._overridable = [value.name for value in self.raw.get_overridable_initializers()]
        self._tensors = [value for value in self.summary.inputs if is_tensor(value)]
        self._outputs = [value.name for value in self.raw.get_outputs()]
        self._tie_axes = tie_axes
        self._last_accepted: object = None

    def _open(self, **settings: Any) -> Any:
        path, name = self.summary.path, self._provider.name
        try:
            raw = start_session(path, self._provider.chain(), **settings)
        except Exception as error:  # its exceptions share no base class
            cause = f"ONNX Runtime cannot load it on {name}: {' '.join(str(error).split())}"
            raise failure_of(self._provider) or refusal(path, cause) from error
        if name not in raw.get_providers():
            raise failure_of(self._provider) or ProviderError(f"{name} dropped out for {path}.")
        return raw

    @property
    def provider(self) -> str:
        """The provider in use, such as "CPUExecutionProvider"."""
        return str(self.raw.get_providers()[0])

    def run(self, inputs: Any) -> list[Any]:
        """The outputs in the file's order, for one array, a list in that order, or a dict.

        Tensors do as well as arrays. A wrong type or shape raises `FeedError`: nothing is cast. A
        failure inside the model raises RuntimeError.
        """
        feed = by_name(inputs, self.summary.inputs, self._overridable)
        given = []
        for value in self._tensors:
            array = feed[value.name] = as_array(value.name, feed[value.name])
            given.append((value, array.dtype, array.shape))
        if given != self._last_accepted:
            check_layouts([layout_of(v, feed[v.name]) for v in self._tensors], self._tie_axes)
            self._last_accepted = given
        try:
            outputs: list[Any] = self.raw.run(self._outputs, feed)
        except Exception as error:
            shapes = ", ".join(f"{value.name!r} {list(shape)}" for value, _, shape in given)
            cause = " ".join(str(error).split())
            raise RuntimeError(f"The model failed on {shapes or 'its inputs'}: {cause}") from error
        return outputs

    def bind(self, inputs: Any) -> Binding:
        """Tie the session to PyTorch tensors on its device, for many runs at one shape.

        `inputs` are as for `run`, but must be tensors. Raises FeedError if they do not fit.
        """
        feed = by_name(inputs, self.summary.inputs, self._overridable)
        for name, tensor in feed.items():
            if not hasattr(tensor, "data_ptr"):
                raise FeedError(f"{name!r} is a {type(tensor).__name__}; bind takes torch tensors.")
        layouts = [(v, dtype_of(feed[v.name]), tuple(feed[v.name].shape)) for v in self._tensors]
        check_layouts(layouts, self._tie_axes)
        return Binding(self.raw, feed, self.summary.outputs, self._provider.device)
