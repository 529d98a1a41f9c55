from tiny_models import save_llama


def test_parameters_take_effect(run_page, tmp_path):
    save_llama(tmp_path)
    run_page(
        "kv_cache",
        model=(f"hf:{tmp_path}", "LlamaForCausalLM is verified"),
        new_tokens=(17, "17 tokens are equal"),
    )
