"""The programs that examine the machine. Each module's `examine` runs in a process of its own."""

# The name of a probe's facts, and its module.
PROBES = {
    "system": "system",
    "driver": "driver",
    "toolkit": "toolkit",
    "torch": "pytorch",
    "onnxruntime": "onnx_runtime",
}
