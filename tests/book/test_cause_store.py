"""The store of causes is well formed, and the recipes that report its ids agree with it."""

import ast
import re

import pytest

from support import ROOT
from torchbook.content.catalogue import pages
from torchbook.content.records import records_of
from torchbook.errors import TorchbookError
from torchbook.files import CAUSES
from torchbook.recipes.deploy.quantize.pipeline import FIXES as QUANTIZE_FIXES
from torchbook.recipes.deploy.verified_export.fixes import FIXES
from torchbook.recipes.training.audit.rules import RULES
from torchbook.recipes.training.slow_training.fixes import FIXES as PROFILE_FIXES
from torchbook.why.layout import how_known
from torchbook.why.store import causes, read_causes

ENTRY = "[a]\nmeaning = 'Why.'\n[[a.situations]]\nfix = 'How.'\n"


def doctors_findings():
    """Each id and page that the doctor's rules name in a call of `finding`."""
    rules = (ROOT / "recipes/environment/doctor/rules").glob("*.py")
    tree = ast.Module([ast.parse(file.read_bytes()) for file in rules], [])
    named = {
        node.targets[0].id: node.value
        for node in ast.walk(tree)
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "id"
    }
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "finding":
            id, _, topic = node.args[:3]
            for choice in ast.walk(named.get(ast.unparse(id), id)):
                if isinstance(choice, ast.Constant):
                    yield choice.value, topic.value


def test_each_file_belongs_to_a_page():
    files = {(path.parent.name, path.stem) for path in CAUSES.glob("*/*.toml")}
    of_pages = {file for file in files if file[0] != "libraries"}
    assert of_pages and of_pages <= {(page.chapter, page.topic) for page in pages()}


def test_causes_refer_only_to_what_exists():
    topics = {page.topic for page in pages()}
    for cause in causes().values():
        assert re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)+", cause.id)
        assert cause.meaning and cause.situations, cause.id
        assert set(cause.hides) <= causes().keys() - {cause.id}, cause.id
        assert {cause.topic, *cause.see_also} <= topics, cause.id
        assert bool(cause.symptom) == bool(cause.match or cause.weak), cause.id
        assert bool(cause.symptom) != bool(cause.title), cause.id
        assert bool(cause.command) == (cause.evidence == "finding"), cause.id


def test_pages_show_only_known_ids():
    shown = {record["id"] for page in pages() for record in records_of(page.notebook, "error")}
    assert shown - {None} <= causes().keys()


@pytest.mark.parametrize("id", FIXES | PROFILE_FIXES)
def test_export_and_profile_print_a_fix_and_a_page_of_the_store(id):
    (fix, topic), cause = (FIXES | PROFILE_FIXES)[id], causes()[id]
    assert fix.split() in [situation.fix.split() for situation in cause.situations]
    assert topic in [cause.topic, *cause.see_also]


@pytest.mark.parametrize("id", QUANTIZE_FIXES)
def test_quantize_prints_a_fix_of_the_store(id):
    assert QUANTIZE_FIXES[id] in [situation.fix for situation in causes()[id].situations]


def test_each_rule_of_the_audit_is_a_cause_with_its_fix_and_its_page():
    audited = [cause for cause in causes().values() if cause.evidence == "audited"]
    stored = {one.id: (one.situations[0].fix, [*one.see_also, one.topic][0]) for one in audited}
    assert {rule.id: (rule.fix, rule.topic) for rule in RULES} == stored


def test_the_doctor_reports_ids_and_pages_of_the_store():
    findings = set(doctors_findings())
    assert len(findings) > 15
    for id, topic in findings:
        assert topic in [causes()[id].topic, *causes()[id].see_also], id


@pytest.mark.parametrize(
    ("command", "ids"),
    [
        ("export", FIXES),
        ("profile", PROFILE_FIXES),
        ("quantize", QUANTIZE_FIXES),
        ("doctor", dict(doctors_findings())),
    ],
)
def test_a_finding_is_credited_to_the_command_that_reports_it(command, ids):
    findings = [causes()[id] for id in ids if causes()[id].evidence == "finding"]
    assert set(map(how_known, findings)) == {f"a finding of torchbook {command}"}


@pytest.mark.parametrize(
    ("second", "cause"),
    [(ENTRY, "also in one.toml"), ("[b]\nmeening = ''", "meening"), ("[b", "expected")],
)
def test_a_faulty_file_is_named(second, cause, tmp_path):
    (tmp_path / "chapter").mkdir()
    (tmp_path / "chapter/one.toml").write_text(ENTRY)
    (tmp_path / "chapter/two.toml").write_text(second)
    with pytest.raises(TorchbookError, match=f"two.toml.*{cause}"):
        read_causes(tmp_path)


def test_evidence_is_what_the_cause_has_to_show():
    records = [record for page in pages() for record in records_of(page.notebook, "error")]
    on_a_page = {(record["id"], record["evidence"]) for record in records}
    for cause in causes().values():
        if cause.evidence == "audited":
            assert not cause.symptom and cause.broken != cause.fixed, cause.id
        elif not cause.symptom:
            assert (cause.evidence, cause.program) == ("finding", ""), cause.id
        elif cause.evidence == "quoted":
            assert cause.source.startswith("https://") and not cause.program, cause.id
        elif cause.program:
            assert cause.evidence in ("reproduced", "stand-in"), cause.id
            assert {line[:2] for line in cause.program.splitlines()} <= {"", "  ", "- ", "+ "}
            assert cause.broken != cause.fixed, cause.id
        else:
            assert (cause.id, cause.evidence) in on_a_page
