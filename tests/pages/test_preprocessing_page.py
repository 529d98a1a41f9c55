from PIL import Image

from torchbook.files import DATA


def test_parameters_take_effect(run_page, tmp_path):
    Image.open(DATA / "cat.png").convert("RGB").resize((500, 620)).save(tmp_path / "my cat.jpg")
    run_page("preprocessing", image=(str(tmp_path / "my cat.jpg"), "500 x 620 pixels"))
