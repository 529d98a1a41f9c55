def test_parameters_take_effect(run_page):
    run_page(
        "grad_accumulation",
        lengths=([8, 1, 4, 5], "With 18 labels, the accumulated gradient is off by 0%"),
        ranks=(3, "The 3 ranks hold [9, 4, 5]"),
    )
