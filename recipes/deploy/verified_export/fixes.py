"""The fix and the page for each finding, the most telling finding first."""

FIXES = {
    "export-data-dependent": (
        "Compute both sides and choose with torch.where, or branch with torch.cond.",
        "onnx_export",
    ),
    "trace-constant": (
        "Stay in tensors: use torch operations in place of NumPy, .item() and .tolist().",
        "verified_export",
    ),
    "onnx-unsupported-op": (
        "Write the step with simpler operations, or give the exporter a translation for it.",
        "custom_op",
    ),
    "export-shape-branch": (
        "Turn the branch into arithmetic on the size, as in F.pad(x, (0, -width % 8)).",
        "dynamic_shapes",
    ),
    "export-frozen-size": (
        "Use whole-axis tensor operations, not int(), range() or a kernel size made from a shape.",
        "dynamic_shapes",
    ),
    "export-bfloat16": (
        "Export model.float() with float32 inputs; ONNX Runtime's CPU has few bfloat16 kernels.",
        "verified_export",
    ),
    "export-mismatch": (
        "Write the step with other operations, and check any is_tracing or symbolic variant of it.",
        "onnx_export",
    ),
    "export-failed": ("Write the step with plain tensor operations.", "onnx_export"),
    "export-timeout": ("Raise the time limit, or make fewer axes dynamic.", "verified_export"),
    "export-output-type": (
        "Wrap the model in one that returns only the tensors you need.",
        "verified_export",
    ),
    "export-random": (
        "Pass training=self.training to dropout; make any other noise an input.",
        "verified_export",
    ),
    "export-stateful": ("Make the state an input, and return the new state.", "verified_export"),
    "export-loop": (
        "Compute the state from tensors alone; a Python count or length is frozen in the file.",
        "kv_cache",
    ),
    "export-weak-reference": ("Load trained weights, and give a real example.", "verified_export"),
    "export-axis-not-verified": (
        "Give another example with another size, or leave the axis fixed.",
        "dynamic_shapes",
    ),
    "export-untested-branch": (
        "State the axis's range, or give an example from the other side.",
        "verified_export",
    ),
}
