import json
import re

import pytest

from torchbook.cli import main
from torchbook.content.catalogue import pages
from torchbook.content.search import search

BOOK = pages()


def topics(query):
    return [page.topic for page in search(query, BOOK)]


@pytest.mark.parametrize(
    ("query", "topic"),
    [
        ("how do I train on multiple GPUs with torchrun", "ddp"),
        ("loss per sample", "cross_entropy"),
        ("load pretrained weights with a different head", "partial_load"),
        ("collate samples of unequal size", "dataloader"),
        ("TensorRT", "other_runtimes"),
        ("trilinear", "cuda_extension"),
        ("ＧＲＡＤ－ＣＡＭ", "grad_cam"),
        ("多GPU训练", "ddp"),
        ("显存不够怎么办", "gpu_memory"),
        ("转置卷积的权重", "conv_weight_layout"),
        ("corss entorpy", "cross_entropy"),
        ("pixle unshufle", "pixel_unshuffle"),
        ("dataloder", "dataloader"),
        ("lsmt", "lstm_gru"),
        ("tensorb", "tensorboard_logging"),
    ],
)
def test_the_best_page_comes_first(query, topic):
    assert topics(query)[0] == topic


def test_every_page_has_chinese_keywords():
    assert [p.topic for p in BOOK if not re.search("[\u4e00-\u9fff]", "".join(p.keywords))] == []


def test_a_page_is_found_by_its_own_name():
    assert [page.topic for page in BOOK if topics(page.topic)[0] != page.topic] == []


def test_json_has_the_objects_of_list(capsys):
    assert main(["search", "masked", "select", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    main(["list", "--json"])
    listed = json.loads(capsys.readouterr().out)
    assert found[0]["topic"] == "masked_select"
    assert all(page in listed for page in found)
    assert len(found) < len(listed) / 2


@pytest.mark.parametrize("query", ["zzyzx qwfp", "(.*[", "红烧肉", "the"])
def test_nothing_matches(query, capsys):
    assert main(["search", query, "--json"]) == 1
    assert json.loads(capsys.readouterr().out) == []


def test_an_empty_query_is_bad_usage():
    assert main(["search", " "]) == 2
