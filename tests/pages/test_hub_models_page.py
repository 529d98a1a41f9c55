import pytest

from torchbook.page.gate import lack


def test_parameters_take_effect(run_page):
    if why := lack("python:transformers") or lack("hub:distilbert/distilgpt2/model.safetensors"):
        pytest.skip(why)
    run_page("hub_models", new_tokens=(50, "' the capital of the French Republic"))
