def test_parameters_take_effect(run_page, tmp_path):
    run_page(
        "fsdp",
        ranks=(3, "On 3 ranks"),
        output_dir=(str(tmp_path), lambda _: (tmp_path / "fsdp/run/step-3/__2_0.distcp").exists()),
    )
