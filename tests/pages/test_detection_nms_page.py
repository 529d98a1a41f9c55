from PIL import Image


def test_parameters_take_effect(run_page, tmp_path):
    Image.new("L", (90, 140), 128).save(tmp_path / "fog.png")
    run_page(
        "detection_nms",
        image=(str(tmp_path / "fog.png"), "has 90 x 140 pixels"),
        least_score=(0.97, "over 0.97"),
    )
