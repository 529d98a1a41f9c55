"""Name the state, and write the lines that pass it in and out."""

import re
from collections.abc import Mapping

from ...compare_models import Finding, Signature
from ..fixes import FIXES
from .records import State, Variable, identifier

_NAMED = 3
_HOMES = {
    "attribute": "",
    "class attribute": "the class attribute ",
    "global": "the global ",
    "closure": "the closure's variable ",
    "default": "the default argument ",
}


def _listed(variables: tuple[Variable, ...]) -> str:
    names = [f"{_HOMES[one.home]}`{one.name}`" for one in variables[:_NAMED]]
    names += [f"{len(variables) - _NAMED} more"] * (len(variables) > _NAMED)
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _wrapper(variables: tuple[Variable, ...], signature: Signature) -> str:
    arguments = list(dict.fromkeys(signature.path_of(n).split(".")[0] for n in signature.inputs))
    example = signature.example
    if isinstance(example, Mapping):
        arguments = list(example)
    elif isinstance(example, tuple) and len(example) != len(arguments):
        arguments = [f"input_{index}" for index in range(len(example))]
    passed = [f"{name}={name}" if isinstance(example, Mapping) else name for name in arguments]
    names: dict[str, Variable] = {}
    for variable in variables:
        name = identifier(variable)
        is_taken = name in (*names, *arguments, "self", "output")
        names[f"{name}_{len(names)}" if is_taken else name] = variable
    homes = {n: f"self.model{one.access or f'.{identifier(one)}'}" for n, one in names.items()}
    returned = "".join(f', "next_{name}": {name}' for name in names)
    lines = [
        "class Stateless(torch.nn.Module):",
        "    def __init__(self, model):",
        "        super().__init__()",
        "        self.model = model",
        f"    def forward(self, {', '.join([*arguments, *names])}):",
        *(f"        old_{n}, {home} = {home}, {n}.clone()" for n, home in homes.items()),
        f"        output = self.model({', '.join(passed)})",
        *(f"        {n}, {home} = {home}, old_{n}" for n, home in homes.items()),
        f'        return {{"output": output{returned}}}',
    ]
    starts = [
        f"{name} = {one.start}" if one.start else f"a first {name} of shape {one.shape}"
        for name, one in names.items()
        if one.start or one.holds == "tensor"
    ]
    flags = " ".join(f"--state next_{name}={name}" for name in names)
    example_gets = ", ".join(starts) if len(starts) == len(names) else "the first state"
    code = "\n".join(f"    {line}" for line in lines)
    return f"\n{code}\nExport Stateless(model) with {flags}, and add {example_gets} to the example."


def state_finding(state: State, signature: Signature) -> Finding:
    fix, topic = FIXES["export-stateful"]
    if not state.variables:
        cause = "A second call gives other outputs than the first, through state that is out of "
        return Finding.at(None, "export-stateful", f"{cause}Python's sight", fix, topic)
    variables = tuple(one for one in state.variables if one.holds != "generator")
    if not variables:
        cause = f"The model draws other numbers from {_listed(state.variables)} on each call"
        return Finding.at(state.variables[0].place, "export-random", cause, *FIXES["export-random"])
    effect = "a later call's output can depend on that"
    if state.is_shown:
        effect = "a later call's output depends on that"
    elif not any(one.has_source for one in variables):
        effect = "a later call reads that, in code whose source cannot be found"
    cause = f"A call writes {_listed(variables)}, and {effect}. A file keeps nothing between calls"
    if any(one.place and re.search(r"\.data\b", one.place.code()) for one in variables):
        fix += " Write it without .data, which hides the change from a trace."
    if moved := [one for one in variables if not one.access]:
        homes = " and ".join(f"self.{identifier(one)}" for one in moved)
        fix += f" First keep {_listed(tuple(moved))} as a tensor in the model's {homes}."
    return Finding.at(
        variables[0].place, "export-stateful", cause, fix + _wrapper(variables, signature), topic
    )
