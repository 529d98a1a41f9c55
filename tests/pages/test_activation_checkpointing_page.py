def test_parameters_take_effect(run_page):
    run_page("activation_checkpointing", depth=(4, "one step of 4 layers"))
