"""The command line, and the report that it prints."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from .gathering import gather
from .judging import judge
from .probes import PROBES


def layers(facts: Mapping[str, Any]) -> dict[str, str]:
    """From the facts of `gather`, one line for each layer of the stack, from the hardware up.

    A layer that is not installed reads "none", and one whose probe failed reads "unknown".
    """
    system, driver, toolkit, torch, ort = (facts.get(probe, {}) for probe in PROBES)
    flags = [f for f in system.get("cpu_flags") or [] if f in ("avx", "avx2", "fma", "avx512f")]
    gpus = [f"{gpu['name']} (sm_{gpu['arch']})" for gpu in driver.get("gpus", [])]
    cxx = [f"{k}_{v}" for k, v in sorted(system.get("libstdcxx", {}).items()) if k != "path"]
    free, packages = system.get("shm_free_mib"), system.get("packages", {})

    def absent(probe: Mapping[str, Any]) -> str:
        return "none" if probe.get("installed") is False else "unknown"

    lacking = "none" if "version" in torch else absent(torch)
    session = f", on {ort['provider']}" if "provider" in ort else ""
    return {
        "CPU": " ".join([system.get("machine", "unknown"), *flags]),
        "shared memory": "unknown" if free is None else f"{free:,} MiB free",
        "GPU": ", ".join(gpus) or "none",
        "driver": f"up to CUDA {driver['cuda']}" if "cuda" in driver else absent(driver),
        "nvcc": toolkit.get("cuda") or "none",
        "libstdc++": ", ".join(cxx) or "unknown",
        "Python": system.get("python", "unknown"),
        "torch": torch.get("version") or absent(torch),
        "torch's CUDA": " ".join([torch.get("cuda") or lacking, *torch.get("archs", [])]),
        "cuDNN": str(torch.get("cudnn") or lacking),
        "torchvision": torch.get("torchvision") or packages.get("torchvision", "none"),
        "ONNX Runtime": ort.get("version", absent(ort)) + session,
    }


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and print the report.

    It returns 1 if a finding is an error, and else 0. Bad usage exits with status 2.
    """
    parser = argparse.ArgumentParser(
        prog="doctor", description="Find what is wrong with this PyTorch stack."
    )
    parser.add_argument("--json", action="store_true", help="print the facts and findings as JSON")
    parser.add_argument("--time-limit", type=float, default=13, metavar="SECONDS")
    arguments = parser.parse_args(argv)
    try:
        facts = gather(time_limit=arguments.time_limit)
    except ValueError as error:
        parser.error(str(error))
    findings = judge(facts)
    broken = any(finding["severity"] == "error" for finding in findings)
    if arguments.json:
        print(json.dumps({"facts": facts, "findings": findings}, indent=2))
        return int(broken)
    lines = [f"{name:15}{text}" for name, text in layers(facts).items()]
    for one in findings:
        lines += ["", f"{one['severity']}: {one['id']}", f"  {one['message']}"]
        lines += [f"  Fix: {one['fix']}", f"  Page: {one['topic']}"]
    lines += ["", "Something is broken." if broken else "Nothing was found broken."]
    encoding = sys.stdout.encoding or "ascii"
    print("\n".join(lines).encode(encoding, "backslashreplace").decode(encoding))
    return int(broken)
