"""The first advice fits the paste, and the rules that order it are well formed."""

import re

import pytest

from torchbook.content.catalogue import pages
from torchbook.why import explain
from torchbook.why.answers import advice, in_general
from torchbook.why.excerpts import Excerpts, Pair
from torchbook.why.facts import PLACEHOLDER
from torchbook.why.matches import Match, signatures
from torchbook.why.rulebook import _TABLES, DEFINITIONS, expanded
from torchbook.why.store import causes

NO_KERNEL = "RuntimeError: CUDA error: no kernel image is available for execution on the device"
OOM = "CUDA out of memory. Tried to allocate 2.00 GiB"


def keys(missing, unexpected):
    return (
        "RuntimeError: Error(s) in loading state_dict for Net:\n"
        f'\tMissing key(s) in state_dict: "{missing}", "b.bias".\n'
        f'\tUnexpected key(s) in state_dict: "{unexpected}", "c.bias".'
    )


def card(name, capability):
    return (
        f"UserWarning: NVIDIA GeForce {name} with CUDA capability sm_{capability} is not "
        "compatible with the current PyTorch installation.\nThe current PyTorch install supports "
        f"CUDA capabilities sm_70 sm_75.\n{NO_KERNEL}"
    )


def bce(prediction, target):
    return (
        f"ValueError: Target size (torch.Size([{target}])) must be the same as input size "
        f"(torch.Size([{prediction}]))"
    )


def sizes(a, b, axis):
    return (
        f"RuntimeError: The size of tensor a ({a}) must match the size of tensor b ({b}) "
        f"at non-singleton dimension {axis}"
    )


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (keys("fc.weight", "head.weight"), "another architecture"),
        (keys("fc.weight", "module.fc.weight"), "removeprefix('module.')"),
        (keys("fc.weight", "net.body.fc.weight"), "removeprefix('net.body.')"),
        (keys("module.fc.weight", "fc.weight"), "before you wrap the model"),
        (keys("fc.weight", "state_dict"), "checkpoint['state_dict']"),
        (card("RTX 5070 Ti", 120), "--index-url https://download.pytorch.org/whl/cu128"),
        (card("GTX 1080", 61), "cu126"),
        (card("RTX 3090", 86), "The card is newer than the wheel"),
        (card("GTX 1080", 61).replace("sm_75", "sm_120"), "cu126"),
        ("nvcc fatal   : Unsupported gpu architecture 'compute_120'", "toolkit 12.8"),
        ("#error -- unsupported GNU version! gcc versions later than 11 are not", "CC=gcc-11"),
        ("#error -- unsupported GNU version! gcc versions later than 13 are not", "CC=gcc-13"),
        ("Could not locate cudnn_ops_infer64_8.dll. Please make sure it is in your", "cuDNN 8 for"),
        ("Could not load library libcudnn_ops_infer.so.8. Error: libcudnn_ops", "cu12==8.*"),
        ("TypeError: len() of a 0-d tensor", "squeeze"),
        ("AttributeError: module 'torch' has no attribute 'float8_e4m3fn'", "torch to 2.3"),
        (bce("4, 1", "4"), "unsqueeze(1)"),
        (bce("4, 3", "4, 1"), "CrossEntropyLoss"),
        (bce("4, 1, 32, 32", "4, 1, 64, 64"), "another height and width"),
        (sizes(32, 5, axis=0), "fixes a batch size"),
        (sizes(32, 31, axis=2), "stride"),
        ("RuntimeError: expected device cuda:1 but got device cuda:0", "several GPUs"),
        ("RuntimeError: a Tensor with 2 elements cannot be converted to Scalar", ".mean()"),
        ("Fatal error: QLinearAdd is not a registered function/op", "Upgrade ONNX Runtime"),
        ("Could not run 'a::b' with arguments from the 'XLA' backend", "extension"),
        ("Could not export Python function call 'SwishImplementation'", "nn.SiLU"),
        ("Could not export Python function call '_forward'", "torch.jit.ignore"),
        ("torch.load(f)\nUnpicklingError: invalid load key, 'v'.", "git lfs pull"),
        ("torch.load(f)\nUnpicklingError: invalid load key, '\\x08'.", "loader of that format"),
    ],
)
def test_the_first_advice(text, words):
    assert words in explain(text)[0].fixes[0]


@pytest.mark.parametrize(
    "message",
    [
        "Could not locate cudnn_ops64_9.dll. Please make sure it is in your library path!",
        "RuntimeError: Library cublas64_12.dll is not found or cannot be loaded",
        "RuntimeError: cuDNN version incompatibility: PyTorch was compiled against (9, 1, 0)",
        "RuntimeError: cuDNN error: CUDNN_STATUS_SUBLIBRARY_VERSION_MISMATCH",
        "RuntimeError: CUDA error: CUBLAS_STATUS_INVALID_VALUE when calling `cublasSgemm`",
    ],
)
def test_windows_gets_no_advice_for_linux(message):
    text = f'  File "C:\\work\\run.py", line 3, in <module>\n    run()\n{message}'
    fixes = explain(text)[0].fixes
    assert fixes and "LD_LIBRARY_PATH" not in " ".join(fixes)


@pytest.mark.parametrize(
    "wrapper",
    [
        "RuntimeError: Caught RuntimeError in DataLoader worker process 0. Original Traceback:",
        "RuntimeError: Caught RuntimeError in replica 0 on device 0.",
        "torch._dynamo.exc.BackendCompilerFailed: backend='inductor' raised:",
        "RuntimeError: Failed to import transformers.trainer because of the following error "
        "(look up to see its traceback):",
    ],
)
@pytest.mark.parametrize(
    ("inner", "id"),
    [
        (OOM, "cuda-oom"),
        ("'Net' object has no attribute 'x'", None),
        ("No module named 'torch.a'", "torch-name-missing"),
    ],
)
def test_a_wrapper_gives_way_to_a_known_error_on_its_line(wrapper, inner, id):
    (alone,) = explain(wrapper)
    assert explain(f"{wrapper} {inner}")[0].id == (id or alone.id)


@pytest.mark.parametrize(
    "text",
    [
        "jaxlib.xla_extension.XlaRuntimeError: RESOURCE_EXHAUSTED: CUDA out of memory",
        "XlaRuntimeError: INTERNAL: CUDA error: an illegal memory access was encountered",
        "OSError: (External) CUDA error(209), no kernel image is available for execution",
        "ValueError: (InvalidArgument) The size of tensor a (3) must match the size of tensor b",
    ],
)
def test_a_wording_of_jax_or_paddle_gets_no_answer_even_beside_torch(text):
    assert explain(f"import torch\n{text}") == []


@pytest.mark.parametrize(
    "folder", ["/home/me/pytorch-yolo/", "C:\\work\\MyTorchApp\\", "/srv/onnx_demo/"]
)
def test_the_folder_of_a_project_is_no_sign_of_torch(folder):
    text = '  File "{}load.py", line 3, in load\nUnpicklingError: pickle data was truncated'
    assert explain(text.format(folder)) == []
    assert (
        explain(text.format(f"{folder}venv/lib/site-packages/torch/"))[0].id == "checkpoint-corrupt"
    )


def test_every_placeholder_of_the_advice_can_be_filled():
    for cause in causes().values():
        assert in_general(cause).fixes, cause.id
        for one in cause.situations:
            groups = re.compile(expanded(one.sign or "")).groupindex
            assert set(PLACEHOLDER.findall(advice(one))) <= {*groups, *DEFINITIONS}, cause.id
            assert one.within in DEFINITIONS or hasattr(Excerpts, one.within), cause.id


def test_no_two_causes_can_give_way_to_each_other():
    def is_general(cause):
        return cause.general or cause.wraps

    for cause in causes().values():
        for hidden in map(causes().get, cause.hides):
            assert cause.id not in hidden.hides, cause.id
            assert is_general(hidden) or not is_general(cause), cause.id


def test_the_rules_use_only_names_that_exist():
    given = {*dir(Match), *Match.__annotations__, *Excerpts.__annotations__, *dir(Pair)}
    given |= {"it", "other", "text", "topic", "words", "only", "signed", "ruled_out"}
    cases = [case for definition in DEFINITIONS.values() for case in definition]
    conditions = [one for case in cases for one in case.conditions]
    conditions += [one for _, signature, _ in signatures() for one in signature.conditions]
    used = [case.operand for case in cases if case.operand]
    used += [name for case in cases for name in PLACEHOLDER.findall(case.says)]
    used += [name for one in conditions for name in (one.left, one.right)]
    parts = {part for name in used for part in name.lstrip("-").split("cause.")[0].split(".")}
    assert {part for part in parts if part and not part.isdigit()} <= {*given, *DEFINITIONS}


def test_each_subject_is_that_of_a_page():
    (step,) = DEFINITIONS["subject_named"][0].steps
    rows = re.findall(
        r"^ +\|? +(?:\(\?:)?([\w|]+)\)?\[ \]", step.patterns[0].compiled.pattern, re.M
    )
    topics = {topic for row in rows for topic in row.split("|")}
    assert len(topics) > 20 and topics <= {page.topic for page in pages()}


def test_no_pattern_of_several_lines_loses_a_space_between_words():
    sources = list(_TABLES["patterns"].values())
    cases = (case for definition in DEFINITIONS.values() for case in definition)
    sources += [one._source for case in cases for step in case.steps for one in step.patterns]
    verbose = [re.sub(r"#.*", "", source) for source in sources if "\n" in source]
    assert len(verbose) > 10
    assert [words for source in verbose for words in re.findall(r"[a-z]+ [a-z]+", source)] == []
