import shutil
from pathlib import Path

import matplotlib
import torch
from PIL import Image, ImageDraw, ImageFont, ImageOps

from torchbook.recipes.models.aster import Aster


def test_parameters_take_effect(run_page, tmp_path):
    sign = Image.new("RGBA", (400, 120))
    ImageDraw.Draw(sign).text((20, 20), "EXIT47", "navy", ImageFont.load_default(60))
    sign = ImageOps.expand(sign.crop(sign.getbbox()), 10).rotate(8, expand=True)
    sign.save(tmp_path / "我的 标牌.png")
    (data := tmp_path / "我的 crops").mkdir()
    sign.save(data / "a.png")
    (data / "gt.txt").write_text("".join(f"a.png\tя{n:03b}\n" for n in range(8)), "utf-8")
    shutil.copy(Path(matplotlib.get_data_path(), "fonts/ttf/cmss10.ttf"), data)
    run_page(
        "aster",
        data=(str(data), "It is saved as"),
        alphabet=("01яx", ", 4 symbols"),
        font_folder=(str(data), "No font has я"),
        image=(str(tmp_path / "我的 标牌.png"), "Read 'EXIT47'"),
        beam=(2, "Beam of 2"),
        test_size=(100, "On 100 unseen strings"),
        steps=(3, "3 steps only show"),
        rectify=(False, "aster_no_rectifier.pt and aster.onnx are in"),
        use_trained=(True, "trained here"),
        output_dir=(str(tmp_path / "out"), lambda _: (tmp_path / "out/aster/aster.onnx").is_file()),
    )
    weights = torch.load(tmp_path / "out/aster/aster_no_rectifier.pt", weights_only=True)
    assert weights.keys() == Aster(rectify=False).state_dict().keys()
    assert Aster.load(tmp_path / "out/aster_own/aster.pt").alphabet.symbols == "01яx"
