"""`why` on known wordings, in every form of paste, and on what the pages themselves reproduce."""

import json
import random
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from support import python
from torchbook.cli import main
from torchbook.content.catalogue import pages
from torchbook.content.records import records_of
from torchbook.why import explain
from torchbook.why.logs import LIMIT
from torchbook.why.paste import decode
from torchbook.why.store import causes

OOM = "RuntimeError: CUDA out of memory. Tried to allocate 2.00 GiB"


def read_wordings():
    for line in Path(__file__).with_name("why_wordings.txt").read_text("utf-8").splitlines():
        if line.startswith("[") and line.endswith("]") and " " not in line:
            expected = None if line == "[none]" else line[1:-1]
        elif line and not line.startswith("# "):
            yield expected, line.replace(r"\n", "\n").replace(r"\t", "\t")


WORDINGS = list(read_wordings())
ONE_LINERS = [(expected, text) for expected, text in WORDINGS if "\n" not in text]


def first_id(text):
    return next((answer.id for answer in explain(text)), None)


def misses(cases):
    return [(want, got, text) for want, text in cases if (got := first_id(text)) != want]


def wrapped(text, prefix="", suffix="", width=37):
    return "\n".join(prefix + text[i : i + width] + suffix for i in range(0, len(text), width))


def full_width(text):
    return text.translate({ord(mark): ord(mark) + 0xFEE0 for mark in ":,()[]!"})


FORMS = {
    "as it is": str,
    "wrapped inside words": wrapped,
    "torchrun": lambda text: wrapped(text, "[rank0]: "),
    "timestamps": lambda text: wrapped(text, "2025-03-01T10:22:01.1234567Z "),
    "a logger": lambda text: wrapped(text, "[2025-03-01 10:22:01,123] ERROR - [rank3]: "),
    "syslog": lambda text: wrapped(text, "Mar  1 10:22:01 node7 python[812]: "),
    "docker compose": lambda text: wrapped(text, "trainer-1  | "),
    "pytest": lambda text: wrapped(text, "E       "),
    "a box": lambda text: f"╭{'─' * 39}╮\n{wrapped(text, '│ ', ' │')}\n╰{'─' * 39}╯",
    "colours": lambda text: wrapped(text, "\x1b[1;31m", "\x1b[0m\x1b[K"),
    "colours without their escape": lambda text: wrapped(text, "[1;31m", "[0m"),
    "backticks and curly quotes": lambda text: "```\n“" + text.replace("'", "’") + "”\n```",
    "full-width punctuation": full_width,
    "JSON": lambda text: json.dumps({"message": text}, ensure_ascii=False),
    "Windows": lambda text: f'  File "C:\\Users\\李\\run.py", line 3\r\n    run()\r\n{text}\r\n',
}


@pytest.mark.parametrize("form", FORMS)
def test_known_wordings_in_every_form(form):
    cases = WORDINGS if form == "as it is" else ONE_LINERS[list(FORMS).index(form) % 3 :: 3]
    assert misses((expected, FORMS[form](text)) for expected, text in cases) == []


def test_every_error_that_a_page_shows_leads_back_to_its_id():
    shown = [r for page in pages() for r in records_of(page.notebook, "error") if r["id"]]
    assert len(shown) > 100
    assert misses((record["id"], record["message"]) for record in shown) == []


def test_each_symptom_finds_its_cause():
    assert misses((one.id, one.symptom) for one in causes().values() if one.symptom) == []


def misread(text, rng):
    slips = {"l": "1", "i": "l", "o": "0", "m": "rn", "e": "c"}
    return "".join(slips.get(c, "") if rng.random() < 0.03 else c for c in text)


def test_letters_lost_in_a_screenshot():
    rng = random.Random(0)
    cases = [(want, misread(text, rng)) for want, text in ONE_LINERS if want]
    assert len(misses(cases)) <= 0.1 * len(cases), misses(cases)


@pytest.mark.parametrize(
    ("library", "expected"),
    [
        ("libcudart.so.10.1", "missing-cuda-library"),
        ("libnccl.so.2", "missing-cuda-library"),
        ("libnvJitLink.so.12", "missing-cuda-library"),
        ("libnvinfer.so.8", "missing-library"),
        ("libtorch_cpu.so", "missing-library"),
        ("libcurl.so.4", None),
        ("libcups.so.2", None),
        ("libnvme.so.1", None),
        ("libglib-2.0.so.0", None),
    ],
)
def test_a_missing_library_is_known_by_its_own_name_in_each_wording(library, expected):
    frame = '  File "/app/lib/cuda_utils.py", line 8\n'
    for words in ("cannot open shared object file", "无法打开共享对象文件"):
        assert first_id(f"{frame}ImportError: {library}: {words}") == expected
    searched = first_id(f"{frame}ValueError: {library} not found in the system path")
    assert searched == (expected if expected == "missing-cuda-library" else None)


@pytest.mark.parametrize(
    ("wheel", "expected"),
    [
        ("torch-1.12.0+cu113", "pip-no-matching-torch"),
        ("torchvision-0.13.0", "pip-no-matching-torch"),
        ("onnxruntime_gpu-1.17.0", "pip-no-matching-torch"),
        ("dlib-19.22.99", None),
        ("torch_scatter-2.0.9", None),
        ("facenet_pytorch-2.5.3", None),
    ],
)
def test_a_refused_wheel_is_known_by_its_own_name_and_not_by_the_prompt(wheel, expected):
    error = f"ERROR: {wheel}-cp310-cp310-win_amd64.whl is not a supported wheel on this platform."
    assert first_id(f"(torch) C:\\> pip install -r requirements.txt\n{error}") == expected


ENVIRONMENTS = [
    "({}) me@box:~$ python run.py",
    "({}) [me@login1 runs]$ python run.py",
    "({}) $ python run.py",
    r"({}) C:\Users\me>python run.py",
    r"({}) PS D:\code> python run.py",
    r"D:\Anaconda\envs\{}\python.exe D:/code/run.py",
    r'  File "D:\Anaconda\envs\{}\lib\runpy.py", line 3, in run',
    r'  File "D:\code\{}\Lib\site-packages\pandas\io\common.py", line 3, in read',
    '  File "/opt/conda/envs/{}/lib/python3.9/site-packages/pandas/io/common.py", line 3, in read',
    '  File "/home/me/{}/lib64/python3.12/site-packages/pandas/io/common.py", line 3, in read',
]
OF_ANY_LIBRARY = [
    "_pickle.UnpicklingError: pickle data was truncated",
    "AttributeError: 'tuple' object has no attribute 'size'",
    "error: Microsoft Visual C++ 14.0 or greater is required.",
    "ImportError: lxml/etree.cpython-39-x86_64-linux-gnu.so: undefined symbol: xmlFree",
    "ImportError: /lib/libc.so.6: version `GLIBC_2.29' not found",
]


@pytest.mark.parametrize("line", ENVIRONMENTS)
@pytest.mark.parametrize("name", ["torch", "PyTorch", "py39-torch2.1_gpu", "torch_to_torch"])
def test_the_name_of_an_environment_is_no_sign_of_torch(line, name):
    frame = f'  File "/envs/{name}/lib/python3.9/site-packages/torch/hub.py", line 8, in load'
    for error in OF_ANY_LIBRARY:
        assert first_id(f"{line.format(name)}\n{error}") is None
        assert first_id(f"{line.format(name)}\n{frame}\n{error}") is not None


def test_an_environment_named_after_onnx_does_not_make_another_framework_ours():
    frame = '  File "/envs/{}/lib/python3.9/site-packages/{}/run.py", line 8, in run\n'
    assert first_id(frame.format("onnx", "paddle") + OOM) is None
    assert first_id(frame.format("paddle", "torch") + OOM) == first_id(OOM) is not None


TYPE_NAMES = {
    "cpu": ["torch.{}Tensor", "CPU{}Type"],
    "cuda": ["torch.cuda.{}Tensor", "CUDA{}Type"],
    "mps": ["MPS{}Type"],
    "xpu": ["XPU{}Type", "torch.xpu.{}Tensor"],
    "npu": ["torch.npu.{}Tensor"],
    "directml": ["privateuseone{}Type"],
}


@pytest.mark.parametrize(
    "wording",
    [
        "RuntimeError: Input type ({}) and weight type ({}) should be the same",
        "RuntimeError: Input type ({}) and bias type ({}) should be the same",
        "RuntimeError: Expected object of type {} but found type {} for argument #2 'other'",
        "RuntimeError: expected type {} but got {}",
    ],
)
def test_two_type_names_are_blamed_only_for_what_differs_between_them(wording):
    rng = random.Random(wording)
    for _ in range(40):
        devices = rng.choice([rng.sample(list(TYPE_NAMES), 2), [rng.choice(list(TYPE_NAMES))] * 2])
        dtypes = rng.choices(["Float", "Half", "BFloat16", "Double", "Byte"], k=2)
        pairs = {"device-mismatch": devices, "dtype-mismatch": dtypes}
        true = {cause for cause, (one, other) in pairs.items() if one != other}
        if not true:
            continue
        names = [rng.choice(TYPE_NAMES[d]).format(t) for d, t in zip(devices, dtypes, strict=True)]
        text = wording.format(*names)
        assert {first_id(text), first_id(text.lower())} <= true, text
        for damaged in (misread(text, rng), text[: rng.randint(30, len(text))]):
            assert first_id(damaged) in {*true, None}, damaged


@pytest.mark.parametrize(
    ("expected", "text"),
    [
        ("broadcast-shape", "RuntimeError: The size of tensor a (80) must ma"),
        ("inplace-autograd", "RuntimeError: one of the variables needed for grad..."),
        ("backward-twice", "RuntimeError: Trying to backward through the gr"),
        ("collate-size", "RuntimeError: stack expects each tensor to"),
        ("device-mismatch", "RuntimeError: Expected all tensors to be on…"),
        ("cuda-arch", "RuntimeError: CUDA error: no kernel image is avail"),
        (None, "RuntimeError: Expected"),
        (None, "RuntimeError: CUDA error:"),
    ],
)
def test_cut_off(expected, text):
    assert first_id(text) == expected


@pytest.mark.parametrize("separator", ["\n", " "])
def test_an_error_anywhere_in_a_long_log(separator):
    filler = separator.join(f"step {n}: loss went down, tensor size is fine" for n in range(4000))
    cases = [(want, separator.join([filler, text, filler])) for want, text in ONE_LINERS[::9]]
    assert misses(case for case in cases if case[0]) == []
    assert explain(filler) == []


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "gbk"]
)
def test_files_in_every_encoding(encoding, tmp_path, capsys):
    log = tmp_path / "训练 log.txt"
    log.write_bytes("PS> python train.py\r\n非法指令 (核心已转储)\r\n".encode(encoding))
    assert main(["why", str(log), "--json"]) == 0
    (answer,) = json.loads(capsys.readouterr().out)
    assert list(answer)[:7] == ["id", "topic", "cause", "fix", "evidence", "broken", "fixed"]
    assert (answer["id"], answer["topic"]) == ("illegal-instruction", "illegal_instruction")


def test_utf_8_cut_inside_a_character():
    assert first_id(decode("非法指令 (核心".encode()[:-1])) == "illegal-instruction"


def test_the_answer_says_what_its_evidence_is():
    texts = ["IndexError: Target 3 is out of bounds", "munmap_chunk(): invalid pointer", OOM]
    assert [explain(text)[0].evidence for text in texts] == ["reproduced", "stand-in", "quoted"]


def test_a_message_in_words_or_on_standard_input(capsys):
    assert main(["why", *OOM.split()]) == 0
    shown = capsys.readouterr().out
    assert all(part in shown for part in ("Cause:", "Fix:", "gpu_memory.ipynb", "quoted"))
    for words in (["-"], []):
        command = [sys.executable, "-m", "torchbook", "why", *words]
        piped = subprocess.run(command, input=OOM.encode("utf-16"), capture_output=True, timeout=60)
        assert (piped.returncode, piped.stdout.decode()) == (0, shown)


@pytest.mark.parametrize("text", ["ZeroDivisionError: division by zero", "~who " + "x" * 5000])
def test_an_unknown_error_suggests_search(text, capsys):
    assert main(["why", text, "--json"]) == 1
    shown = capsys.readouterr()
    assert json.loads(shown.out) == []
    assert "torchbook search" in shown.err


def test_unreadable_input(tmp_path, capsys):
    with (tmp_path / "huge.log").open("wb") as file:
        file.truncate(LIMIT + 1)
    causes = {
        tmp_path / "huge.log": "over the limit of 32 MiB",
        tmp_path / "missing.log": "No such file",
        tmp_path: "Is a directory",
        " ": "nothing to look up",
    }
    for argument, cause in causes.items():
        assert main(["why", str(argument)]) == 2
        assert cause in capsys.readouterr().err


def test_it_imports_nothing_heavy():
    code = f"""
        import sys, torchbook.cli
        assert torchbook.cli.main(["why", "{OOM}"]) == torchbook.cli.main(["search", "oom"]) == 0
        assert not {{"torch", "numpy", "nbformat", "IPython"}} & set(sys.modules)
    """
    result = python("-c", textwrap.dedent(code))
    assert result.returncode == 0, result.stderr


def test_the_notebook_hint_follows_the_exception_and_leaves_it_alone(tmp_path):
    import nbclient
    import nbformat

    known = f"raise RuntimeError('{OOM} <b>')"
    sources = [known, "%load_ext torchbook", "%reload_ext torchbook", known, "1 / 0", "2"]
    sources += ["%unload_ext torchbook", known]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    nbclient.execute(notebook, cwd=tmp_path, allow_errors=True)
    before, _, _, hinted, unknown, fine, _, after = (cell.outputs for cell in notebook.cells)
    assert [output.output_type for output in hinted] == ["error", "display_data"]
    assert (hinted[0].ename, hinted[0].evalue) == (before[0].ename, before[0].evalue)
    assert "gpu_memory" in hinted[1].data["text/html"]
    assert len(unknown) == len(fine) == len(after) == 1
