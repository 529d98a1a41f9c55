"""The command line. A command's module is imported only when that command runs."""

import argparse
import importlib
import io
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from torchbook import __version__
from torchbook.errors import TorchbookError, UsageError, nearest

__all__ = ["main"]
_MODEL = "FILE.py:FUNC that returns (model, example, ...), hf:OWNER/NAME, hf:FOLDER or timm:NAME"
_DATA = (
    "FILE.npz, FILE.py:FUNC, or a CSV or JSON Lines table as FILE[:COLUMN,...]; "
    "for hf: and timm: also a text file or a folder of images"
)


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _add_budgets(command: argparse.ArgumentParser) -> "argparse._MutuallyExclusiveGroup":
    budget = command.add_mutually_exclusive_group()
    for flag, meaning in {
        "--max-accuracy-drop": "how far accuracy may fall, where 0.01 is one point",
        "--max-perplexity-rise": "how far a language model's perplexity may rise, as a share",
        "--min-agreement": "the share of answers that must stay",
        "--min-cosine": "the least mean cosine to the float outputs",
    }.items():
        budget.add_argument(flag, metavar="F", type=float, help=meaning)
    budget.add_argument(
        "--metric", metavar="FILE.py:FUNC", help="FUNC(outputs, example) scores each sample"
    )
    command.add_argument("--max-drop", metavar="F", type=float, help="how far --metric may fall")
    command.add_argument(
        "--max-kl", metavar="F", type=float, help="a language model's largest KL divergence"
    )
    return budget


def _add_check(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--check",
        metavar="DIR",
        type=_path,
        help="also write a check to hand over: python DIR/check.py FILE.onnx needs no PyTorch",
    )
    parser.add_argument(
        "--check-samples",
        action="store_true",
        help="let the check hold your own examples (default: made-up inputs only)",
    )


def _parser() -> tuple[argparse.ArgumentParser, list[str]]:
    parser = argparse.ArgumentParser(
        prog="torchbook",
        description="A PyTorch and ONNX knowledge base that proves what it says.",
        epilog="Exit status: 0 done, 1 failed or found nothing, 2 bad usage or unreadable input.",
    )
    parser.add_argument("--version", action="version", version=f"torchbook {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(name: str, module: str, summary: str) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        subparser.set_defaults(module=module)
        return subparser

    lab = command("lab", "lab", "open JupyterLab at the index")
    lab.add_argument(
        "folder",
        metavar="DIR",
        nargs="?",
        type=_path,
        help="where to lay the pages, keeping edited ones (default: the checkout if there is one, "
        "else ./torchbook-pages)",
    )
    lab.add_argument("--port", type=int, default=8888, help="the first port to try (default: 8888)")
    lab.add_argument("--no-browser", action="store_true", help="only print the link")

    listing = command("list", "listing", "list the pages and their recipes")
    listing.add_argument("--json", action="store_true", help="print one JSON array")

    search = command("search", "search", "find pages by their words, in English or Chinese")
    search.add_argument("words", metavar="WORDS", nargs="+")
    search.add_argument("--json", action="store_true", help="print one JSON array")

    why = command("why", "why", "look up an error message or a log")
    why.add_argument(
        "text",
        metavar="TEXT|FILE|-",
        nargs="*",
        help="a message, a cause's id, log files (plain or gzipped, up to 32 MiB each), "
        "or - for standard input (the default)",
    )
    why.add_argument("--json", action="store_true", help="print one JSON array")

    doctor = command("doctor", "doctor", "find what is wrong with this machine's PyTorch stack")
    doctor.add_argument("--json", action="store_true", help="print the facts and findings as JSON")
    doctor.add_argument("--time-limit", metavar="SECONDS", help="for the probes (default: 13)")

    check = command("check", "check", "run the pages' assertions on this stack")
    check.add_argument("topics", metavar="TOPIC", nargs="*", help="default: every page")
    check.add_argument("--json", action="store_true", help="print one JSON array")

    run = command("run", "run", "run a page with your own parameters")
    run.add_argument("topic", metavar="TOPIC")
    run.add_argument(
        "-p",
        dest="parameters",
        nargs=2,
        action="append",
        default=[],
        metavar=("NAME", "VALUE"),
        help="set a parameter; may be repeated, and wins over -f",
    )
    run.add_argument(
        "-f", dest="file", type=_path, metavar="FILE", help="read parameters from YAML or JSON"
    )
    run.add_argument(
        "-o",
        dest="output",
        type=_path,
        metavar="OUT.ipynb",
        help="the executed notebook (default: ./TOPIC.out.ipynb)",
    )
    run.add_argument("--html", action="store_true", help="also write one self-contained OUT.html")

    copy = command("copy", "copy", "copy a recipe into your project")
    copy.add_argument("recipe", metavar="RECIPE")
    copy.add_argument("destination", metavar="DEST", type=_path, help="a folder; made if missing")
    copy.add_argument("--with-tests", action="store_true", help="copy the recipe's tests too")
    copy.add_argument(
        "--diff", action="store_true", help="write nothing; show local edits and newer code"
    )
    copy.add_argument("--force", action="store_true", help="replace edited files, keeping backups")

    command("audit", "watch", "run a training script, and name its silent bugs by line")
    command("profile", "watch", "run a training script, say where its time goes, and try fixes")

    export = command("export", "export", "export a model to ONNX, and verify the file")
    export.epilog = "Exit status: 0 verified, 3 restricted, 1 refused, 2 bad usage."
    export.add_argument("model", metavar="MODEL", help=_MODEL)
    export.add_argument(
        "-o",
        dest="output",
        metavar="OUT",
        type=_path,
        required=True,
        help="a file that ends in .onnx; for hf: also a folder, which gets the tokenizer too",
    )
    export.add_argument(
        "--dynamic",
        metavar="INPUT:AXIS=NAME,...",
        action="append",
        default=[],
        help="an argument's name or position, and its dynamic axes; axes with one name are tied. "
        "Or auto, the default for hf: and timm:, or none",
    )
    export.add_argument(
        "--state",
        metavar="OUTPUT=INPUT",
        action="append",
        default=[],
        help="an output that feeds an input of the next call; the loop is then verified",
    )
    export.add_argument(
        "--dtype",
        choices=["float32", "float16", "bfloat16"],
        help="what an hf: or timm: model is loaded as (default: float32)",
    )
    export.add_argument(
        "--fuse",
        action="store_true",
        help="use ONNX Runtime's fused operators if that verifies and is faster (hf: and timm:)",
    )
    export.add_argument(
        "--range",
        dest="ranges",
        metavar="NAME=MIN:MAX",
        action="append",
        default=[],
        help="the only sizes that an axis needs; the file refuses others",
    )
    export.add_argument("--exporter", choices=["dynamo", "legacy"], help="try only this one")
    export.add_argument(
        "--time-limit",
        metavar="SECONDS",
        type=float,
        help="CPU seconds for each attempt (default: 40, and 600 for hf: and timm:)",
    )
    _add_check(export)
    export.add_argument("--json", action="store_true", help="print the whole report as JSON")

    compare = command(
        "compare", "compare", "tell whether two models or ONNX files compute the same"
    )
    compare.epilog = "Exit status: 0 same, 1 different, 2 bad usage or no verdict."
    compare.add_argument("a", metavar="A", help="the reference: a MODEL or an ONNX file")
    compare.add_argument("b", metavar="B", help="what is held to it: a MODEL or an ONNX file")
    compare.add_argument("--examples", metavar="DATA", help=_DATA)
    _add_budgets(compare).add_argument(
        "--budget", action="store_true", help="hold a quantised B to quantize's default budget"
    )
    compare.add_argument("--json", action="store_true", help="print the whole report as JSON")

    quantize = command("quantize", "quantize", "make a smaller or faster file that stays accurate")
    quantize.epilog = "Exit status: 0 verified, 1 refused, 2 bad usage or data."
    quantize.add_argument(
        "model", metavar="A", help=f"a float ONNX file or export folder, or {_MODEL}"
    )
    quantize.add_argument(
        "-o",
        dest="output",
        metavar="OUT.onnx",
        type=_path,
        required=True,
        help="the file to write, or a new folder for an encoder-decoder",
    )
    quantize.add_argument(
        "--examples",
        metavar="DATA",
        required=True,
        help=_DATA,
    )
    quantize.add_argument(
        "--goal", choices=["speed", "size"], help="default: the fastest, or else the smallest"
    )
    _add_budgets(quantize)
    quantize.add_argument(
        "--this-cpu",
        action="store_true",
        help="allow a range that saturates on an x86 without VNNI, if this CPU is no such one",
    )
    quantize.add_argument(
        "--time-limit",
        metavar="SECONDS",
        type=float,
        default=1800,
        help="when the search stops and its best so far is judged (default: 1800)",
    )
    quantize.add_argument(
        "--threads", metavar="N", type=int, help="time on this many (default: all that are free)"
    )
    _add_check(quantize)
    quantize.add_argument("--json", action="store_true", help="print the whole report as JSON")
    return parser, list(commands.choices)


def _protect_values(words: list[str]) -> list[str]:
    """Mark the VALUE of each `-p NAME VALUE`: argparse would take `-1e3` for an option."""
    return [f"\0{w}" if i > 1 and words[i - 2] == "-p" else w for i, w in enumerate(words)]


def _dispatch(words: list[str]) -> int:
    parser, commands = _parser()
    if not words:
        parser.print_help(sys.stderr)
        return 2
    if not words[0].startswith("-") and words[0] not in commands:
        suggestions = ", ".join(nearest(words[0], commands) or commands)
        raise UsageError(f"no command is named {words[0]!r}. Try: {suggestions}.")
    arguments = parser.parse_args(_protect_values(words) if words[0] == "run" else words)
    if words[0] == "run":
        arguments.parameters = [(name, value[1:]) for name, value in arguments.parameters]
    status: int = importlib.import_module(f"torchbook.commands.{arguments.module}").main(arguments)
    sys.stdout.flush()
    return status


def _hang_up(number: int, frame: object) -> None:
    signal.signal(number, signal.SIG_IGN)  # the shell sends a second one, during the clean-up
    raise KeyboardInterrupt


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line and return its exit status."""
    words = list(sys.argv[1:] if argv is None else argv)
    if words[:1] in (["audit"], ["profile"]):  # a script must get Python's own streams and signals
        from torchbook.commands import watch

        return watch.main(words[0], words[1:])
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack the letters of a path
        sys.stdout.reconfigure(errors="backslashreplace")
    if argv is None:  # as a program, clean up after `kill` as after Ctrl-C
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
            signal.signal(signal.SIGHUP, _hang_up)  # under nohup it stays ignored
    try:
        return _dispatch(words)
    except TorchbookError as error:
        print(f"torchbook: {error}", file=sys.stderr)
        return error.exit_status
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # for the flush at exit
        return 0
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        print(f"torchbook: {where}{error.strerror or error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("torchbook: interrupted", file=sys.stderr)
        return 130
