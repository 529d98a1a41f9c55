import pytest

from support import check_page_run, output_text
from torchbook.content.catalogue import find_page
from torchbook.content.records import records_of


@pytest.fixture
def run_page(tmp_path_factory, record_property):
    """run_page(topic, name=(value, effect), ...) runs a page under plain papermill.

    Every parameter but `device` needs a value other than its default. An effect is text that
    this run shows and the stored page does not, or a function that checks the run's output text.
    """

    def run(topic, **trials):
        page = find_page(topic)
        assert set(trials) | {"device"} == set(page.defaults) | {"device"}, "try every parameter"
        values = {name: value for name, (value, _) in trials.items()}
        assert all(value != page.defaults[name] for name, value in values.items())
        notebook = check_page_run(topic, values, tmp_path_factory.mktemp(topic))
        for record in records_of(notebook, "not_run"):
            record_property("not_run", record)
        shown, stored = output_text(notebook), output_text(page.notebook)
        for name, (_, effect) in trials.items():
            if callable(effect):
                assert effect(shown), f"{name} had no effect"
            else:
                assert effect not in stored, f"{effect!r} does not depend on {name}"
                assert effect in shown, f"{name} had no effect: no {effect!r} in\n{shown}"
        return shown

    return run
