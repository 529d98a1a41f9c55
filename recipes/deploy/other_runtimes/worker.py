"""The child process: converts or runs the model in its working folder, in full precision.

Each `load_` function is also the least code that runs a converted model in your own program.
"""

import importlib
import json
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Arrays = list[NDArray[Any]]
Job = dict[str, Any]
Run = Callable[[Arrays], Arrays]
_MNN_WINOGRAD_LEVEL = 3


def import_openvino() -> Any:
    # `import openvino` tries to import its converter, which reports the import to Intel.
    blocked: dict[str, Any] = dict.fromkeys(["openvino.tools.ovc", "openvino_telemetry"])
    sys.modules.update(blocked)
    import openvino

    return openvino


def convert_openvino(job: Job) -> None:
    openvino = import_openvino()
    model = openvino.Core().read_model("model.onnx")
    openvino.save_model(model, "model.xml", compress_to_fp16=False)


def load_openvino(job: Job) -> Run:
    exact = {"INFERENCE_PRECISION_HINT": "f32"}  # the default is bfloat16 where the CPU has it
    model = import_openvino().Core().compile_model("model.xml", "CPU", exact)
    return lambda arrays: list(model(arrays).to_tuple())


def convert_mnn(job: Job) -> None:
    # Importing MNN.tools.mnnconvert would pip-install a logging client and call its server.
    converter = importlib.import_module("_tools")
    files = ["--modelFile", "model.onnx", "--MNNModel", "model.mnn"]
    converter.mnnconvert(["mnnconvert", "-f", "ONNX", *files, "--useGeluApproximation", "0"])


def _narrowed(array: NDArray[Any]) -> NDArray[Any]:
    """MNN and ncnn compute in 32 bits."""
    return np.array(array, np.float32 if array.dtype.kind == "f" else np.int32, order="C")


def load_mnn(job: Job) -> Run:
    import MNN

    exact = MNN.nn.create_runtime_manager(({"backend": 0, "precision": "high"},))
    exact.set_hint(_MNN_WINOGRAD_LEVEL, 0)  # its large tiles cost a network two digits
    names = job["inputs"], job["outputs"]
    model = MNN.nn.load_module_from_file("model.mnn", *names, runtime_manager=exact)
    types = {"float32": MNN.expr.float, "int32": MNN.expr.int, "uint8": MNN.expr.uint8}

    def run(arrays: Arrays) -> Arrays:
        arrays = [array if array.dtype == np.uint8 else _narrowed(array) for array in arrays]
        inputs = [
            MNN.expr.const(a, list(a.shape), MNN.expr.NCHW, types[a.dtype.name]) for a in arrays
        ]
        outputs = [MNN.expr.convert(output, MNN.expr.NCHW) for output in model.forward(inputs)]
        if not outputs:
            raise RuntimeError("MNN returned no outputs")
        return [np.array(output.read()).reshape(output.shape) for output in outputs]

    return run


def load_ncnn(job: Job) -> Run:
    import ncnn

    net = ncnn.Net()
    for option in ("fp16_packed", "fp16_storage", "fp16_arithmetic", "bf16_storage"):
        setattr(net.opt, f"use_{option}", False)
    if net.load_param("model.ncnn.param") or net.load_model("model.ncnn.bin"):
        sys.exit("ncnn cannot load what pnnx wrote")
    # Only the sample script that pnnx writes tells which axis it took for the batch.
    script = Path("model_ncnn.py").read_text(encoding="utf-8")
    found = re.findall(r"\b((?:in|out)\d+)\.numpy\(.*?batch_index=(\d+)", script)
    batch = {name: {"batch_index": int(axis)} for name, axis in found}

    def run(arrays: Arrays) -> Arrays:
        extractor, outputs = net.create_extractor(), []
        for index, array in enumerate(map(_narrowed, arrays)):
            extractor.input(f"in{index}", ncnn.Mat(array, **batch.get(f"in{index}", {})).clone())
        for index in range(len(job["outputs"])):
            status, output = extractor.extract(f"out{index}")
            if status:
                sys.exit(f"ncnn failed to compute output {index}, with status {status}")
            outputs.append(output.numpy(**batch.get(f"out{index}", {})).copy())
        return outputs

    return run


def convert_tensorrt(job: Job) -> None:
    import tensorrt

    logger = tensorrt.Logger(tensorrt.Logger.WARNING)
    builder = tensorrt.Builder(logger)
    network, config = builder.create_network(0), builder.create_builder_config()
    parser = tensorrt.OnnxParser(network, logger)
    if not parser.parse_from_file("model.onnx"):
        sys.exit("\n".join(str(parser.get_error(i)) for i in range(parser.num_errors)))
    config.clear_flag(tensorrt.BuilderFlag.TF32)
    profile = builder.create_optimization_profile()
    for name, shapes in job["profile"].items():
        profile.set_shape(name, *shapes)
    config.add_optimization_profile(profile)
    engine = builder.build_serialized_network(network, config)
    if engine is None:
        sys.exit("TensorRT parsed the model, and built no engine")
    Path("model.engine").write_bytes(bytes(engine))


def load_tensorrt(job: Job) -> Run:
    import tensorrt
    import torch

    runtime = tensorrt.Runtime(tensorrt.Logger(tensorrt.Logger.WARNING))
    engine = runtime.deserialize_cuda_engine(Path("model.engine").read_bytes())
    context = engine.create_execution_context()

    def on_gpu(name: str, array: NDArray[Any]) -> torch.Tensor:
        typed = np.array(array, tensorrt.nptype(engine.get_tensor_dtype(name)), order="C")
        tensor = torch.from_numpy(typed).cuda()
        context.set_tensor_address(name, tensor.data_ptr())
        return tensor

    def run(arrays: Arrays) -> Arrays:
        tensors = {}
        for name, array in zip(job["inputs"], arrays, strict=True):
            if not context.set_input_shape(name, array.shape):
                sys.exit(f"Error: {name} of shape {array.shape} is outside the engine's ranges")
            tensors[name] = on_gpu(name, array)
        for name in job["outputs"]:
            shape = tuple(context.get_tensor_shape(name))
            if -1 in shape:
                sys.exit(
                    f"Error: the size of {name} depends on the values, so it cannot be checked"
                )
            tensors[name] = on_gpu(name, np.zeros(shape))
        if not context.execute_async_v3(torch.cuda.current_stream().cuda_stream):
            sys.exit("TensorRT failed to run the engine")
        return [tensors[name].numpy(force=True) for name in job["outputs"]]

    return run


def main(job: Job) -> None:
    if job["step"] == "convert":
        globals()[f"convert_{job['runtime']}"](job)
        return
    run = globals()[f"load_{job['runtime']}"](job)
    for file in job["feeds"]:
        with np.load(file) as feed:
            arrays = list(feed.values())
        np.savez(file, *run(arrays))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
