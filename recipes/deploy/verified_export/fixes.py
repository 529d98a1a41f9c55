"""The fix and the page for each finding, the most telling finding first."""

ADVICE = {
    "branch": (
        "Compute both sides and choose with torch.where, or branch with torch.cond. If you train "
        "through torch.where, mask the unused side's input too, or its NaN gradient leaks through."
    ),
    "loop": (
        "Run a fixed number of steps, keep a mask of the rows that have finished, and cut the "
        "result outside the model; or export one step and loop over it with --state."
    ),
    "selection": (
        "Do the work on the selection even when it is empty, or keep every row and weigh it by the "
        "mask."
    ),
    "count": (
        "Work on all the selected elements at once, or take a fixed number of them with topk and "
        "return a mask of the real ones."
    ),
    "number": (
        "Use the number as a tensor: index stacked results with it, or compare it with "
        "torch.arange to mask a fixed number of steps."
    ),
    "outputs": "Return the same kinds of tensors on both sides, with an empty one for None.",
    "size": "Turn the branch into arithmetic on the size, as in F.pad(x, (0, -width % 8)).",
    "hidden": "Let the model branch while it is exported too; both sides go into the file.",
}
"""For each kind of decision that a file cannot hold whole."""

FIXES = {
    "export-data-dependent": (ADVICE["branch"], "verified_export"),
    "trace-constant": (
        "Stay in tensors: use torch operations in place of NumPy, .item() and .tolist().",
        "verified_export",
    ),
    "onnx-unsupported-op": (
        "Write the step with simpler operations, or give the exporter a translation for it.",
        "custom_op",
    ),
    "export-shape-branch": (ADVICE["size"], "dynamic_shapes"),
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
