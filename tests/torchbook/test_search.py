import json
import re

import jupytext
import pytest

from tools import record
from torchbook.cli import main
from torchbook.content.catalogue import pages
from torchbook.content.search import WEAK, search
from torchbook.content.terms import terms_of, words_in
from torchbook.why.store import causes

BOOK = pages()
QUESTIONS = [
    ("loss not decreasing", "stuck_loss"),
    ("损失不下降", "stuck_loss"),
    ("training is slow", "slow_training"),
    ("my model is not learning", "stuck_loss"),
    ("memory leak", "slow_training"),
    ("overfitting", "validation_gap"),
    ("the loss just won’t drop", "stuck_loss"),
    ("val loss rising while train loss falls", "validation_gap"),
    ("poor generalisation", "validation_gap"),
    ("each epoch takes forever", "slow_training"),
    ("pytorch training error: oom", "gpu_memory"),
    ("torch doesnt see my graphics card", "doctor"),
    ("torch.nn.CrossEntropyLoss", "cross_entropy"),
    ("num_workers", "dataloader"),
    ("nn.ConvTranspose3d weight shape", "conv_weight_layout"),
    ("ort ignores the gpu", "ort_session"),
    ("quantized resnet50 lost accuracy", "quantize"),
    (
        "Hello, I am new to PyTorch and have been training a small image classifier since Monday. "
        "Everything is fine for a while, but then the loss suddenly turns into nan. Any ideas?",
        "nan_hunt",
    ),
    ("请问验证集的损失越来越大是怎么回事", "validation_gap"),
    ("每次跑出来的结果都不同，种子已经固定", "reproducibility"),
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
]
OFF_TOPIC = [
    "how to install Photoshop",
    "best reinforcement learning algorithm",
    "pytorch",
    "pytorch model error",
    "train timetable for Berlin",
    "center a div with CSS",
    "如何安装微信",
]


def topics(query):
    return [hit.page.topic for hit in search(query, BOOK)]


@pytest.mark.parametrize(("query", "topic"), QUESTIONS)
def test_the_best_page_comes_first(query, topic):
    assert topics(query)[0] == topic


@pytest.mark.parametrize("query", [query for query, _ in QUESTIONS[:15]])
def test_a_short_question_that_a_page_answers_is_not_weak(query):
    assert not search(query, BOOK)[0].weak


@pytest.mark.parametrize("query", OFF_TOPIC)
def test_a_question_on_something_else_is_weak(query):
    assert all(hit.weak for hit in search(query, BOOK))


def test_a_weak_match_says_so_in_text_and_in_json(capsys):
    for query, weak in [("how to install Photoshop", True), ("overfitting", False)]:
        assert main(["search", query]) == 0
        assert (WEAK in capsys.readouterr().out) == weak
        main(["search", query, "--json"])
        assert json.loads(capsys.readouterr().out)[0]["weak"] == weak


def test_a_negation_is_read_alike_in_every_form_and_is_not_lost():
    forms = ["loss not decreasing", "loss doesn't go down", "loss wont fall", "损失不下降"]
    negated, plain = terms_of(words_in(forms[0])), terms_of(words_in("loss decreasing"))
    assert [terms_of(words_in(form)) for form in forms] == [negated] * len(forms)
    assert not set(negated.joined) & set(plain.joined)


def test_a_page_is_among_the_first_for_each_of_its_questions():
    stored = [(question, page.topic) for page in BOOK for question in page.questions]
    assert [question for question, topic in stored if topic not in topics(question)[:3]] == []


@pytest.mark.parametrize(
    ("symptom", "topic", "command"),
    [
        ("my loss is not going down", "stuck_loss", "torchbook audit"),
        ("训练特别慢", "slow_training", "torchbook profile"),
        ("overfiting", "validation_gap", "torchbook audit"),
        ("how to install Photoshop", "doctor", "torchbook search"),
    ],
)
def test_why_leads_from_a_symptom_to_pages_and_names_no_cause(symptom, topic, command, capsys):
    assert main(["why", symptom]) == 1
    shown = capsys.readouterr().out
    listed = re.findall(r"^  (\w+): ", shown, re.MULTILINE)
    assert listed == topics(symptom)[:3] and listed[0] == topic
    assert command in shown and "guesses, not answers" in shown and "Cause:" not in shown
    assert (WEAK in shown) == (symptom in OFF_TOPIC)


@pytest.mark.parametrize("opening", ["RuntimeError:", "Epoch 3:", "step 1\n"])
def test_why_offers_no_command_for_a_log_that_it_does_not_know(opening, capsys):
    assert main(["why", f"{opening} the loss is not going down"]) == 1
    shown = capsys.readouterr().out
    assert "stuck_loss" in shown and "torchbook audit" not in shown


def test_every_page_has_chinese_keywords():
    assert [p.topic for p in BOOK if not re.search("[\u4e00-\u9fff]", "".join(p.keywords))] == []


def test_a_page_is_found_by_its_own_name():
    assert [page.topic for page in BOOK if topics(page.topic)[0] != page.topic] == []


def test_a_page_is_found_by_the_id_of_each_of_its_errors():
    assert [id for id, cause in causes().items() if topics(id)[0] != cause.topic] == []


def test_a_draft_keeps_the_questions(tmp_path, monkeypatch):
    monkeypatch.setattr(record, "NOTEBOOKS", tmp_path / "notebooks")
    draft = jupytext.read(record._write_draft(BOOK[0]), fmt="py:percent")
    assert draft.metadata["torchbook"]["questions"] == BOOK[0].questions != []


def test_json_has_the_objects_of_list(capsys):
    assert main(["search", "masked", "select", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    main(["list", "--json"])
    listed = json.loads(capsys.readouterr().out)
    assert found[0]["topic"] == "masked_select"
    assert all(page.pop("weak") in (True, False) and page in listed for page in found)
    assert len(found) < len(listed) / 2


@pytest.mark.parametrize("query", ["zzyzx qwfp", "(.*[", "红烧肉", "the"])
def test_nothing_matches(query, capsys):
    assert main(["search", query, "--json"]) == 1
    assert json.loads(capsys.readouterr().out) == []


def test_an_empty_query_is_bad_usage():
    assert main(["search", " "]) == 2
