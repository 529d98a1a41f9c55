def test_parameters_take_effect(run_page, tmp_path):
    run_page(
        "lora",
        rank=(2, "At rank 2, 1,172 numbers"),
        output_dir=(str(tmp_path), lambda _: (tmp_path / "lora").is_dir()),
    )
