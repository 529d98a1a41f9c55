from tiny_models import save_bert


def test_parameters_take_effect(run_page, tmp_path):
    save_bert(tmp_path / "bert")
    run_page(
        "pretrained_models",
        model=(f"hf:{tmp_path / 'bert'}", "--range sequence=1:40"),
        output_dir=(
            str(tmp_path / "out"),
            lambda _: (tmp_path / "out/pretrained/other/model.onnx").is_file(),
        ),
    )
