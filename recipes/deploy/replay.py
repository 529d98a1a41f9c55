"""Tell whether an ONNX file, on this machine, computes what its model did.

    python check.py FILE.onnx [--provider NAME]

It runs the file on the probes that lie beside this script, and exits with 0 if it passes and with
1 if not. It needs only NumPy and ONNX Runtime, and Python 3.9 or later.
"""

# Needs from pip: onnxruntime
from __future__ import annotations

import argparse
import hashlib
import io
import json
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

__all__ = [
    "CPU",
    "FORMAT",
    "Verdict",
    "check",
    "digest_of",
    "import_runtime",
    "judge_probe",
    "read_check",
    "run_probe",
    "start_session",
]

CPU, FORMAT = "CPUExecutionProvider", 1
_EXACT_INT8 = "session.x64quantprecision"


class Verdict(NamedTuple):
    """Whether a file passed, and why. `str(verdict)` is the text to show."""

    passed: bool
    lines: list[str]
    shares: list[float]
    """For each probe, its largest error as a share of what is allowed. Above 1, it fails."""

    def __str__(self) -> str:
        return "\n".join(self.lines)


def import_runtime() -> Any:
    """ONNX Runtime, whose official builds send telemetry unless told not to before they start.

    It returns the module, with telemetry off unless ORT_DISABLE_TELEMETRY says otherwise. Raises
    ModuleNotFoundError, with what to install, if it is missing.
    """
    quiet = os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1") == "1"
    try:
        import onnxruntime
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "ONNX Runtime is missing: pip install onnxruntime, or onnxruntime-gpu for CUDA"
        ) from error
    if quiet:
        onnxruntime.disable_telemetry_events()  # for when it was imported earlier
    return onnxruntime


def start_session(
    file: str | os.PathLike[str] | bytes,
    providers: Sequence[Any] = (CPU,),
    *,
    config: Mapping[str, object] | None = None,
    options: Any = None,
    **settings: Any,
) -> Any:
    """An `InferenceSession` for `file`, a path or a serialised model, that logs nothing.

    `settings` are attributes of `SessionOptions`, and `config` has its entries; both are added to
    `options`, if you give some. A failure is raised, and never moves the session to the CPU. The
    runtime may still leave out one of the `providers`, so ask the session's `get_providers`.
    """
    runtime = import_runtime()
    if options is None:
        options, settings = runtime.SessionOptions(), {"log_severity_level": 4, **settings}
    for name, value in settings.items():
        setattr(options, name, value)
    for name, value in (config or {}).items():
        options.add_session_config_entry(name, str(value))
    source = file if isinstance(file, bytes) else os.fspath(file)
    session = runtime.InferenceSession(source, options, list(providers), enable_fallback=False)
    session.disable_fallback()
    return session


def digest_of(file: Path) -> str:
    """The SHA-256 of `file`, or an empty string if there is none."""
    if not file.is_file():
        return ""
    digest = hashlib.sha256()
    with file.open("rb") as stream:
        while block := stream.read(2**20):
            digest.update(block)
    return digest.hexdigest()


def read_check(folder: Path) -> tuple[Any, list[Any]]:
    """The facts and the probes in `folder`. Raises ValueError for damage or another format."""
    import numpy as np

    try:
        facts = json.loads((folder / "check.json").read_bytes())
        if facts["format"] != FORMAT:
            raise ValueError(f"it has format {facts['format']}, and this script reads {FORMAT}")
        data = (folder / "probes.npz").read_bytes()
        if hashlib.sha256(data).hexdigest() != facts["sha256"]["probes.npz"]:
            raise ValueError("probes.npz is damaged, or belongs to another check")
        arrays = dict(np.load(io.BytesIO(data), allow_pickle=False))
        text = arrays["probes"].tobytes()
        return facts, json.loads(text, object_hook=lambda one: arrays.get(one.get("$"), one))
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ValueError(f"the check in {folder} cannot be read: {error}") from error


def run_probe(sessions: Sequence[Any], probe: Any) -> Iterator[dict[str, Any]]:
    """The outputs of each call of `probe`, made in the one of `sessions` that the call names.

    An input is a tile that is repeated to its shape, or else an output of an earlier call.
    """
    import numpy as np

    made: list[dict[str, Any]] = []
    for call in probe["calls"]:
        session, feed = sessions[call["file"]], {}
        for name, one in call["inputs"].items():
            feed[name] = one["tile"] if "tile" in one else made[one["call"]][one["output"]]
            for axis, size in enumerate(one.get("shape", ())):
                feed[name] = np.take(feed[name], np.arange(size), axis, mode="wrap")
        values = session.run(None, feed)
        made.append({one.name: values[n] for n, one in enumerate(session.get_outputs())})
        yield made[-1]


def _judge_output(got: Any, wanted: Any) -> tuple[float, str]:
    import numpy as np

    values, bounds, shape = wanted["values"], wanted["bounds"], tuple(wanted["shape"])
    if (got.dtype, got.shape) != (values.dtype, shape):
        return np.inf, f"is {got.dtype} {got.shape}, and should be {values.dtype} {shape}"
    if wanted["finite"] and not np.isfinite(got).all():
        return np.inf, "holds NaN or infinity"
    if not values.size:
        return 0.0, ""
    places = wanted["steps"].cumsum(dtype=np.int64)  # a large output is only sampled
    got = got.reshape(-1)[places]
    with np.errstate(all="ignore"):
        shares = abs(got.astype(float) - values.astype(float)) / bounds
        shares = np.where(np.isnan(shares), np.inf, shares)
        shares[(got == values) | np.isinf(bounds)] = 0
        typical = float(np.sqrt(np.mean(shares**2))) / wanted["rms"]
    worst = int(shares.argmax())
    if shares[worst] <= 1 < typical:
        return typical, f"is off by {typical:.2g} times what is allowed, on average"
    place = tuple(map(int, np.unravel_index(places[worst], shape))) if shape else ()
    return max(float(shares[worst]), typical), (
        f"is off in {(shares > 1).sum():,} of {shares.size:,} values; at {place} it is "
        f"{got[worst]:.7g}, not {values[worst]:.7g}, and {bounds[worst]:.2g} is allowed"
    )


def judge_probe(sessions: Sequence[Any], probe: Any) -> tuple[float, str]:
    """The largest error as a share of its bound, and where it lies."""
    try:
        made = list(run_probe(sessions, probe))
    except Exception as error:  # the runtime's exceptions share no base class
        return (0.0, "") if probe["guard"] else (float("inf"), f"the runtime fails: {error}")
    if probe["guard"]:
        return float("inf"), f"the file accepts it, though it should check that {probe['guard']}"
    worst = 0.0, ""
    for number, call in enumerate(probe["calls"]):
        for name, wanted in call["expected"].items():
            share, words = _judge_output(made[number][name], wanted)
            worst = max(
                worst, (share, f"in call {number + 1}, " * (len(made) > 1) + f"{name} {words}")
            )
            if share > 1:  # later calls only inherit the fault
                return worst
    return worst


def _open(facts: Any, given: Path, provider: Any, **settings: Any) -> tuple[list[Path], list[Any]]:
    """A session for each file of the check. The one that is `given` may have any name."""

    def opened(file: Path) -> Any:
        if not file.is_file():
            raise ValueError(f"there is no file {file}")
        try:
            session = start_session(file, [provider], **settings)
        except Exception as error:
            weights = [name for one in facts["files"] for name in one["weights_files"]]
            missing = ", ".join(name for name in weights if not file.with_name(name).exists())
            hint = f" It was handed over with {missing}, which is not beside it." * bool(missing)
            raise ValueError(f"{file} does not load on {provider[0]}.{hint} {error}") from error
        if provider[0] not in session.get_providers():
            raise ValueError(f"{provider[0]} did not start, and the runtime fell back to the CPU")
        return session

    def fits(session: Any, one: Any) -> bool:
        takes, returns = (
            {v.name for v in vs} for vs in (session.get_inputs(), session.get_outputs())
        )
        return takes == {*one["takes"]} and returns >= {*one["returns"]}

    if given.is_dir():
        given /= facts["files"][0]["name"]
    first = opened(given)
    own = next((one for one in facts["files"] if fits(first, one)), facts["files"][0])
    files = [given if one is own else given.with_name(one["name"]) for one in facts["files"]]
    sessions = [first if file is given else opened(file) for file in files]
    for number, one in enumerate(facts["files"]):
        if not fits(sessions[number], one):
            names = f"take {', '.join(one['takes'])} and return {', '.join(one['returns'])}"
            raise ValueError(f"{files[number]} has other inputs or outputs; it should {names}")
    return files, sessions


def _placement(sessions: Sequence[Any], provider: str) -> tuple[bool, str]:
    """A provider may load and then take no node, which only the profile shows."""
    ran, took = 0, []
    for session in sessions:
        events = json.loads(Path(session.end_profiling()).read_bytes())
        found = {one["name"]: one["args"] for one in events if "provider" in one.get("args", ())}
        nodes = [one for one in found.values() if not one["op_name"].startswith("Memcpy")]
        ran += len(nodes)
        took.append(sum(one["provider"] == provider for one in nodes))
    if ran and not all(took):
        return False, f"{provider} started but ran no node of a file, which fell back to the CPU."
    return True, f"{provider} ran {sum(took):,} of {ran:,} nodes, after the runtime had fused some."


def check(
    folder: str | os.PathLike[str],
    file: str | os.PathLike[str],
    provider: str = CPU,
    *,
    options: Mapping[str, str] | None = None,
) -> Verdict:
    """Run a check's probes on an ONNX file.

    An option that starts with "session." is an entry of the session's configuration.
    Where a model has two files, `file` is either one, or their folder. Raises ValueError if the
    check, the file or the provider cannot be used.
    """
    runtime, (facts, probes) = import_runtime(), read_check(Path(folder))
    known = {one.lower(): one for one in runtime.get_available_providers()}
    name = known.get(provider.lower()) or known.get(f"{provider.lower()}executionprovider")
    if not name:
        raise ValueError(f"this ONNX Runtime has no {provider}, only {', '.join(known.values())}")
    own = dict(options or {})
    config = {key: own.pop(key) for key in list(own) if key.startswith("session.")}
    with tempfile.TemporaryDirectory() as scratch:
        profile = {"enable_profiling": name != CPU, "profile_file_prefix": f"{scratch}/profile"}
        files, sessions = _open(facts, Path(file), (name, own), config=config, **profile)
        results = [(probe["name"], *judge_probe(sessions, probe)) for probe in probes]
        is_used, where = _placement(sessions, name) if name != CPU else (True, "")
    del sessions
    shares = [share for _, share, _ in results]
    faults = [f"On {probe}: {why}." for probe, share, why in results if share > 1]
    on = f"{len(probes)} probes, with ONNX Runtime {runtime.__version__} on {name}"
    if faults:
        lines = [f"Failed: {file} fails {len(faults)} of {on}.", *faults[:3], where]
    elif is_used:
        lines = [f"Passed: {file} matches {facts['reference']} on {on}.", where]
        lines.append(f"The largest error is {max(shares):.0%} of its bound.")
    else:
        lines = [f"Failed: {where}"]
    # Saturation can hide within the room that int8 needs, so it is looked for by itself.
    if facts.get("quantised") and name == CPU and _EXACT_INT8 not in config and max(shares) > 0.2:
        precise = check(folder, file, options={**(options or {}), _EXACT_INT8: "1"})
        if precise.passed and sum(precise.shares) < 0.7 * sum(shares):
            faults = [f"Failed: this CPU saturates on the int8 products of {file}."]
            lines = [*faults, f"It comes closer, and passes, with --option {_EXACT_INT8}=1."]
            lines.append("Serve it with that session entry, or quantise it on such a CPU.")
    if faults and is_used and name == "CUDAExecutionProvider" and "use_tf32" not in (options or {}):
        exact = check(folder, file, name, options={**(options or {}), "use_tf32": "0"}).passed
        lines.append(
            f"With TF32 off (--option use_tf32=0) it {'passes' if exact else 'fails too'}."
        )
    for number, one in enumerate(facts["files"]):
        digests = {files[number].with_name(n): sha for n, sha in one["weights_files"].items()}
        same = all(
            digest_of(f) == sha for f, sha in {files[number]: one["sha256"], **digests}.items()
        )
        was = "is byte for byte" if same else "differs in its bytes from"
        lines.append(f"{files[number].name} {was} what was handed over.")
        lines += ["A change that no probe reads is not seen."] * (not same and not faults)
    lines += [f"Note: {note}" for note in facts["notes"]]
    return Verdict(is_used and not faults, [line for line in lines if line], shares)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", help="the ONNX file, or the folder of an export")
    parser.add_argument("--provider", default=CPU, metavar="NAME", help="such as CUDA or TensorRT")
    parser.add_argument(
        "--option", action="append", metavar="KEY=VALUE", help="of the provider, or a session entry"
    )
    try:
        given = parser.parse_args()
        options = dict(one.partition("=")[::2] for one in given.option or ())
        verdict = check(
            Path(__file__).resolve().parent, given.file, given.provider, options=options
        )
    except SystemExit as stop:  # argparse has said why
        return int(bool(stop.code))
    except Exception as error:  # whatever went wrong, the file has not been shown to be right
        why = str(error) if isinstance(error, (ValueError, ImportError)) else repr(error)
        verdict = Verdict(False, [f"Failed: {' '.join(why.split()).rstrip('.')}."], [])
    encoding = sys.stdout.encoding or "utf-8"  # it may lack the letters of a path
    print(str(verdict).encode(encoding, "backslashreplace").decode(encoding))
    return int(not verdict.passed)


if __name__ == "__main__":
    sys.exit(main())
