import argparse
import copy
import io
import pickle
import random
import tarfile
import warnings
import zipfile
from collections import OrderedDict
from fnmatch import fnmatch
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file, save_model
from torch import nn

from torchbook.recipes.modules.partial_load import CheckpointError, load_matching, read_checkpoint


def named(**children):
    return nn.Sequential(OrderedDict(children))


def net(classes=3, width=4):
    body = nn.Sequential(nn.Linear(2, width), nn.BatchNorm1d(width))
    body(torch.randn(5, 2))
    return named(body=body, head=nn.Linear(width, classes))


def prefixed(prefix, model):
    return {prefix + name: value for name, value in model.state_dict().items()}


def assert_same(model, other):
    ours, theirs = (list(m.state_dict().values()) for m in (model, other))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def assert_loads_all(model, source, original, **options):
    report = load_matching(model, source, **options)
    assert report.loaded == list(model.state_dict())
    assert (report.missing, report.unexpected, report.mismatched) == ([], [], {})
    assert_same(model, original)
    return report


def assert_refused(model, source, message):
    before = copy.deepcopy(model)
    with pytest.raises(CheckpointError, match=message):
        load_matching(model, source)
    assert_same(model, before)


def adam_state(model):
    optimizer = torch.optim.Adam(model.parameters())
    model.eval()(torch.ones(1, 2)).sum().backward()
    optimizer.step()
    return optimizer.state_dict()


LAYOUTS = {
    "plain": lambda m: m.state_dict(),
    "nested": lambda m: {"optimizer": adam_state(m), "model": m.state_dict(), "epoch": 3},
    "any key": lambda m: {"loss": torch.ones(()), "run": {"G": prefixed("module.", m)}},
    "tuple": lambda m: (adam_state(m), m.state_dict(), 7),
    "by child": lambda m: {"body": m.body.state_dict(), "head": m.head.state_dict()},
    "with ema": lambda m: {"ema": net().state_dict(), "state_dict": m.state_dict()},
    "lightning": lambda m: {
        "optimizer_states": [adam_state(m)],
        "callbacks": {"ModelCheckpoint{'monitor': 'val.loss'}": {"best": torch.ones(())}},
        "state_dict": prefixed("model.", m),
    },
    "attribute": lambda m: {"state_dict": prefixed("task.backbone._orig_mod.", m)},
    "ddp": lambda m: prefixed("module.", m),
    "stacked": lambda m: prefixed("_orig_mod.module._orig_mod.module.", m),
    "middle": lambda m: prefixed("body.module.", m.body) | prefixed("head._orig_mod.", m.head),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("zipped", [True, False])
def test_layouts_and_formats(layout, zipped, tmp_path):
    original, path = net(), tmp_path / "我的 模型.pth.tar"
    torch.save(LAYOUTS[layout](original), path, _use_new_zipfile_serialization=zipped)
    assert_loads_all(net(), str(path), original)


@pytest.mark.parametrize("seed", range(40))
def test_accounts_for_every_name(seed):
    rng = random.Random(seed)
    fates = ["loaded", *rng.choices(["loaded", "missing", "unexpected", "mismatched"], k=6)]
    model, saved, prefix = nn.Module(), {}, rng.choice(["", "module.", "model.", "_orig_mod.enc."])
    for index, fate in enumerate(fates):
        if fate != "unexpected":
            model.add_module(f"layer{index}", nn.Linear(2, 2, bias=False))
        if fate != "missing":
            saved[f"{prefix}layer{index}.weight"] = torch.randn(2 + (fate == "mismatched"), 2)
    before = copy.deepcopy(model.state_dict())
    report = load_matching(model, rng.choice([saved, {"state_dict": saved}]))
    for kind in ("loaded", "missing", "unexpected", "mismatched"):
        names = [f"layer{index}.weight" for index, fate in enumerate(fates) if fate == kind]
        assert list(getattr(report, kind)) == names
    for name, value in model.state_dict().items():
        assert torch.equal(value, saved[prefix + name] if name in report.loaded else before[name])


def test_the_report_names_prefix_shapes_and_neighbours():
    saved = prefixed("model.", net(classes=5)) | {"criterion.weight": torch.ones(5)}
    assert str(load_matching(net(), {"state_dict": saved})).splitlines() == [
        "Loaded 7 of 9 tensors from state_dict.model.*",
        "  1 unexpected: criterion.weight",
        "  2 mismatched: head.weight (5, 4) -> (3, 4), head.bias (5,) -> (3,)",
    ]


def test_wrappers_on_the_models_side():
    original, model = net(), net()
    model.body = torch.compile(model.body, backend="eager")
    wrapped = torch.compile(nn.DataParallel(model), backend="eager").cpu()
    assert_loads_all(wrapped, original.state_dict(), original)


@pytest.mark.parametrize("theirs", ["", "module.", "model.module."])
@pytest.mark.parametrize("wrapped", [False, True])
def test_a_real_child_named_module(theirs, wrapped):
    def build():
        return named(fc=nn.Linear(2, 2), module=named(fc=nn.Linear(2, 2)))

    original = build()
    model = named(module=build()) if wrapped else build()
    assert_loads_all(model, prefixed(theirs, original), original)


def test_a_real_child_named_module_does_not_fill_its_namesake():
    model = named(fc=nn.Linear(2, 2), module=named(fc=nn.Linear(2, 2)))
    report = load_matching(model, prefixed("module.fc.", nn.Linear(2, 2)))
    assert report.missing == ["fc.weight", "fc.bias"]


def test_a_backbone_finds_its_place_in_a_larger_model():
    original, model = net(), named(backbone=net(), extra=nn.Linear(3, 1))
    report = load_matching(model, original.state_dict())
    assert (report.added_prefix, report.missing) == ("backbone.", ["extra.weight", "extra.bias"])
    assert_same(model.backbone, original)


def test_a_tie_is_not_guessed():
    student = net()
    both = {"state_dict": prefixed("teacher.", net()) | prefixed("student.", student)}
    assert_refused(model := net(), both, "equally well.*prefix='state_dict.student.'")
    load_matching(model, both, prefix="state_dict.student.")
    assert_same(model, student)
    assert_refused(named(left=net(), right=net()), student.state_dict(), "Pass the submodule")


def test_nothing_matches():
    assert_refused(net(), prefixed("fc.", nn.Linear(4, 3)), "Nothing matches.*fc.weight")
    assert_refused(net(), nn.Linear(4, 3).state_dict(), "Nothing matches")
    assert_refused(net(), net(classes=5, width=6).state_dict(), "none of their shapes")
    assert_refused(net(), {"epoch": 3}, "no named weights")
    with pytest.raises(TypeError, match="state_dict"):
        load_matching(net(), net())


def tied():
    model = named(embed=nn.Embedding(5, 2), out=nn.Linear(2, 5, bias=False))
    model.out.weight = model.embed.weight
    return model


def test_tied_weights(tmp_path):
    original, model = tied(), tied()
    save_model(original, str(tmp_path / "tied.safetensors"))  # which keeps one of the two names
    assert_loads_all(model, tmp_path / "tied.safetensors", original)
    assert model.out.weight is model.embed.weight
    assert_loads_all(tied(), original.state_dict(), original)
    untied = {"embed.weight": torch.ones(5, 2), "out.weight": torch.zeros(5, 2)}
    assert_refused(model, untied, "one tensor in the model")


@pytest.mark.parametrize("name", ["权重 1.safetensors", "weights.bin"])
def test_the_format_is_told_by_content(name, tmp_path):
    original = net()
    save_file(prefixed("module.", original), tmp_path / name)
    assert_loads_all(net(), tmp_path / name, original)
    torch.save(original.state_dict(), tmp_path / name)
    assert_loads_all(net(), tmp_path / name, original)


@pytest.mark.parametrize("zipped", [True, False])
def test_saved_on_a_gpu_that_is_not_here(zipped, tmp_path, monkeypatch):
    original, path = net(), tmp_path / "cuda.pt"
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:63")
    torch.save(original.state_dict(), path, _use_new_zipfile_serialization=zipped)
    with pytest.raises(RuntimeError, match="Attempting to deserialize object on"):
        torch.load(path, weights_only=True)
    assert_loads_all(net(), path, original)


def save_compressed(model, path, chosen):
    """As torch.save, with the members that `chosen` matches compressed, and written last."""
    torch.save(model.state_dict(), buffer := io.BytesIO())
    with zipfile.ZipFile(buffer) as stored, zipfile.ZipFile(path, "w") as packed:
        for compress, name in sorted((fnmatch(name, chosen), name) for name in stored.namelist()):
            how = zipfile.ZIP_DEFLATED if compress else zipfile.ZIP_STORED
            packed.writestr(name, stored.read(name), how)


@pytest.mark.parametrize("chosen", ["*/data/*", "*/data/0"])
def test_an_archive_that_is_compressed_in_part(chosen, tmp_path):
    original = net()
    save_compressed(original, tmp_path / "b.pt", chosen)
    assert_loads_all(net(), tmp_path / "b.pt", original)


def test_archives_that_are_compressed_or_have_no_checksums(tmp_path):
    original = net()
    save_compressed(original, tmp_path / "b.pt", "*")
    assert_loads_all(net(), tmp_path / "b.pt", original)
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(original.state_dict(), tmp_path / "c.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert_loads_all(net(), tmp_path / "c.pt", original)


SAVERS = {
    "zip": torch.save,
    "legacy": lambda value, path: torch.save(value, path, _use_new_zipfile_serialization=False),
    "pickle": lambda value, path: path.write_bytes(pickle.dumps(value)),
    "safetensors": save_file,
}


@pytest.mark.parametrize("kind", ["zip", "legacy", "safetensors"])
def test_a_truncated_file_is_refused(kind, tmp_path):
    SAVERS[kind](net().state_dict(), tmp_path / "whole")
    data = (tmp_path / "whole").read_bytes()
    name = max(data.find(b"torch._utils"), 16)
    for length in [*range(16, len(data), 97), *range(name, name + 34), len(data) - 1]:
        (tmp_path / "cut").write_bytes(data[:length])
        assert_refused(net(), tmp_path / "cut", "damaged")


def test_one_changed_bit_is_noticed(tmp_path):
    original, path = net(), tmp_path / "a.pt"
    torch.save(original.state_dict(), path)
    data = bytearray(path.read_bytes())
    data[data.index(original.head.weight.detach().numpy().tobytes())] ^= 1
    path.write_bytes(data)
    assert_refused(net(), path, "damaged.*CRC")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "git lfs pull"),
        (b"\n<!DOCTYPE html>", "web page"),
        (b'{"weight_map": {}}', "shard"),
        (tarfile.TarInfo("sys_info").tobuf(), "tar archive"),
        (b"epoch,loss\n", "not a checkpoint"),
    ],
    ids=["empty", "lfs", "html", "json", "tar", "csv"],
)
def test_other_files_are_named_for_what_they_are(content, message, tmp_path):
    (tmp_path / "a.pt").write_bytes(content)
    assert_refused(net(), tmp_path / "a.pt", message)


def test_absent_files_folders_and_programs(tmp_path):
    assert_refused(net(), tmp_path / "absent.pt", "cannot be read")
    assert_refused(net(), tmp_path, "cannot be read")
    torch.save(net(), tmp_path / "whole.pt")
    assert_refused(net(), tmp_path / "whole.pt", "refused.*Sequential")
    with warnings.catch_warnings(action="ignore"):
        torch.jit.script(nn.Linear(2, 2)).save(str(tmp_path / "script.pt"))
    assert_refused(net(), tmp_path / "script.pt", "TorchScript")


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("kind", ["zip", "legacy", "pickle"])
def test_no_code_is_run(kind, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    SAVERS[kind]({"model": net().state_dict(), "note": Touch(tmp_path / "ran")}, tmp_path / "a.pt")
    assert_refused(net(), tmp_path / "a.pt", "refused.*Nothing was run")
    assert not (tmp_path / "ran").exists()


def test_a_class_that_the_caller_trusts(tmp_path):
    original, path = net(), tmp_path / "a.pt"
    torch.save({"model": original.state_dict(), "args": argparse.Namespace(lr=1)}, path)
    assert_refused(net(), path, "argparse.Namespace")
    with torch.serialization.safe_globals([argparse.Namespace]):
        assert_loads_all(net(), path, original)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda tensor: tensor.to("meta"), "has no data: it was never"),
        (lambda tensor: tensor.to(torch.complex64), "complex"),
        (lambda tensor: tensor.to_sparse(), "undone"),
    ],
)
def test_a_bad_last_tensor_changes_nothing(spoil, message):
    saved = net().state_dict()
    assert_refused(net(), saved | {"head.bias": spoil(saved["head.bias"])}, message)


def test_a_failing_hook_is_undone():
    model = net()
    model.head.register_load_state_dict_post_hook(lambda module, keys: 1 / 0)
    assert_refused(model, net().state_dict(), "undone: division by zero")


def test_a_model_without_storage_is_refused():
    with pytest.raises(CheckpointError, match="to_empty"):
        load_matching(net().to("meta"), net().state_dict())


class Counting(nn.Linear):
    steps = 0

    def get_extra_state(self):
        return {"steps": self.steps}

    def set_extra_state(self, state):
        self.steps = state["steps"]


def test_extra_state_lazy_modules_and_arrays():
    original, model = Counting(2, 2), Counting(2, 2)
    original.steps = 7
    load_matching(model, prefixed("module.", original))
    assert model.steps == 7
    original = nn.Linear(3, 2)
    assert_loads_all(nn.LazyLinear(2), original.state_dict(), original)
    arrays = {name: value.numpy() for name, value in original.state_dict().items()}
    assert_loads_all(nn.Linear(3, 2), arrays, original)


def test_the_model_keeps_its_own_tensors(tmp_path):
    original, model, path = net().half(), net().double(), tmp_path / "a.pt"
    weight = model.head.weight.requires_grad_(False)
    torch.save(original.state_dict(), path)
    load_matching(model, path)
    assert list(read_checkpoint(path)) == list(original.state_dict())
    path.write_bytes(b"")
    assert model.head.weight is weight and not weight.requires_grad
    assert_same(model, original.double())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_between_devices(tmp_path):
    original = net().cuda()
    torch.save(original.state_dict(), tmp_path / "a.pt")
    assert_loads_all(net().cuda(), tmp_path / "a.pt", original)
    assert_loads_all(net(), tmp_path / "a.pt", original.cpu())


def test_a_numbered_layer_is_not_taken_for_a_prefix():
    assert_refused(net(), prefixed("blocks.3.", net()), "Nothing matches")
    assert_refused(named(blocks=nn.Sequential(net())), net().state_dict(), "Nothing matches")


def test_a_layer_of_another_name_does_not_fill_a_bare_layer():
    assert_refused(nn.Linear(4, 3), prefixed("fc.", nn.Linear(4, 3)), "Nothing matches")


def test_a_model_of_one_tensor_finds_it_under_a_prefix():
    original, model = (named(fc=nn.Linear(2, 2, bias=False)) for _ in range(2))
    assert_loads_all(model, prefixed("model.", original), original)


def test_a_checkpoint_that_contains_itself():
    original = net()
    saved = {"model": original.state_dict()}
    saved["again"] = saved
    assert_loads_all(net(), saved, original)


def test_a_usual_place_wins_over_one_that_is_usual_only_in_part():
    original = net()
    saved = {"module": {"ema": net().state_dict()}, "model": original.state_dict()}
    assert_loads_all(net(), saved, original)


def test_every_name_under_a_real_child_named_module_is_paired():
    model = named(fc=nn.Linear(2, 2), module=named(fc=nn.Linear(2, 2)))
    report = load_matching(model, prefixed("fc.", nn.Linear(2, 2)), prefix="")
    assert report.loaded == ["fc.weight", "fc.bias"]


def test_a_loader_that_always_fails_is_undone_to_the_last_buffer():
    def spoil(module, *_):
        for value in module.state_dict().values():
            value.add_(1)
        raise RuntimeError("spoilt")

    model = net()
    model.register_load_state_dict_pre_hook(spoil)
    assert_refused(model, net().state_dict(), "undone: spoilt")


def test_a_plain_load_makes_no_copy_of_the_model():
    model, saved = nn.Linear(500, 500), nn.Linear(500, 500).state_dict()
    with torch.profiler.profile(profile_memory=True) as profile:
        load_matching(model, saved)
    assert max(event.cpu_memory_usage for event in profile.events()) < model.weight.nbytes / 10


def test_a_zip_of_other_files(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.pt", "w") as archive:
        archive.writestr("release/weights.txt", "1 2 3")
    assert_refused(net(), tmp_path / "a.pt", "not one that torch.save wrote")


def test_tied_weights_without_data_are_refused_for_that_reason():
    assert_refused(tied(), tied().to("meta").state_dict(), "has no data")


def test_an_interrupt_in_a_plain_load_is_passed_on(monkeypatch):
    calls = []

    def interrupt(*_, **__):
        calls.append("load")
        raise KeyboardInterrupt

    model = net()
    monkeypatch.setattr(model, "load_state_dict", interrupt)
    with pytest.raises(KeyboardInterrupt):
        load_matching(model, net().state_dict())
    assert calls == ["load"]


@pytest.mark.parametrize("count", [3, 5])
def test_a_report_names_the_added_prefix_and_counts_what_it_does_not_list(count):
    model, extra = named(body=net()), {f"x{n}": torch.ones(()) for n in range(count)}
    assert "into body.*" in str(load_matching(model, model.body.state_dict()))
    text = str(load_matching(model, model.state_dict() | extra))
    assert ("x2 and 2 more" in text) == (count == 5)


@pytest.mark.filterwarnings("ignore:.*torch.jit.* is (deprecated|not supported)")
def test_keras_weights_and_torchscript_are_named_as_such(tmp_path):
    (tmp_path / "keras").write_bytes(b"\x89HDF\r\n\x1a\n")
    torch.jit.trace(nn.Linear(1, 1), torch.ones(1)).save(tmp_path / "script")
    for name, cause in {"keras": "HDF5", "script": r"torch\.jit\.load\(path\)\.state_dict"}.items():
        with pytest.raises(CheckpointError, match=cause):
            read_checkpoint(tmp_path / name)


def test_an_interrupted_load_is_undone_and_stays_an_interrupt():
    def interrupt(*_):
        raise KeyboardInterrupt

    model = net()
    before = copy.deepcopy(model)
    hook = model.head.register_load_state_dict_post_hook(lambda *_: hook.remove() or interrupt())
    with pytest.raises(KeyboardInterrupt):
        load_matching(model, net().state_dict())
    assert_same(model, before)
