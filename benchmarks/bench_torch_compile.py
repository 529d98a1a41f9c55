"""Inductor beside eager on the page's model, before and after its fixes, and on linear layers."""

import ast
import logging
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from benchmarks.measure import Target
from torchbook.content.catalogue import find_page, source_of
from torchbook.recipes.internals.torch_compile import compile_report


def _classes_of_the_page() -> dict[str, Any]:
    names = {"torch": torch, "nn": nn, "log": logging.getLogger(__name__), "__name__": __name__}
    for cell in find_page("torch_compile").cells("code"):
        body = ast.parse(source_of(cell)).body
        classes: list[ast.stmt] = [node for node in body if isinstance(node, ast.ClassDef)]
        exec(compile(ast.Module(classes, []), "torch_compile.ipynb", "exec"), names)
    return names


def run() -> Iterator[Target]:
    torch.manual_seed(0)
    page, x = _classes_of_the_page(), torch.randn(1024, 512)
    models = {
        "Before its fixes": page["Gate"](),
        "After its fixes": page["FixedGate"](),
        "Linear layers": nn.Sequential(nn.Linear(512, 2048), nn.ReLU(), nn.Linear(2048, 512)),
    }
    for name, model in models.items():
        report = compile_report(model, [x])
        what = f"{name}: {report.graphs} graphs, {report.warm_up:.0f} s of warm-up; speed-up"
        yield Target(what, report.speedup, "x", at_least=1 if name == "After its fixes" else None)
