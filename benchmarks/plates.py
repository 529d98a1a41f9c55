"""The number plates of openalpr/benchmarks as a folder of crops, and Tesseract's reading of them.

PLATES names a checkout of that repository, which OpenALPR labelled and offers under the GNU Affero
General Public License 3.0.
"""

import csv
import os
import re
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

from PIL import Image, ImageOps

from torchbook.recipes.environment.saved_files import open_image


def _plates(root: Path) -> Iterator[tuple[Image.Image, str]]:
    for name, _, text in csv.reader(
        (root / "seg_and_ocr/groundtruth.csv").read_text().splitlines()
    ):
        yield open_image(root / "seg_and_ocr/usimages" / name), text
    for label in sorted(root.glob("endtoend/??/*.txt")):
        name, *box, text = label.read_text().split()
        left, top, width, height = map(int, box)
        yield open_image(label.with_name(name)).crop((left, top, left + width, top + height)), text


def write_crops(folder: Path) -> Path:
    folder.mkdir()
    with (folder / "labels.csv").open("w", newline="") as labels:
        for number, (image, text) in enumerate(_plates(Path(os.environ["PLATES"]))):
            image.save(folder / f"{number}.png", compress_level=1)
            csv.writer(labels).writerow([f"{number}.png", text])
    return folder


def tesseract(files: Sequence[Path], mode: int, height: int, symbols: str, work: Path) -> list[str]:
    """All that it reads in each file, once that is grey, of this height and of full contrast."""
    for number, file in enumerate(files):
        image = ImageOps.autocontrast(open_image(file).convert("L"))
        image.resize((round(image.width * height / image.height), height)).save(
            work / f"{number}.png"
        )
    (work / "list.txt").write_text("".join(f"{number}.png\n" for number in range(len(files))))
    words = ["list.txt", "-", "--psm", str(mode), "-c", f"tessedit_char_whitelist={symbols}"]
    read = subprocess.check_output(
        ["tesseract", *words],
        cwd=work,
        env=os.environ | {"OMP_THREAD_LIMIT": "1"},
        stderr=subprocess.DEVNULL,
        text=True,
    )
    return [re.sub(r"\s", "", page) for page in read.split("\f")][: len(files)]
