"""PETS 2009 S2L1 as a MOTChallenge sequence.

The video is `vtest.avi` of Debian's opencv-doc. It is copyright of the University of Reading, which
permits academic and industrial research that names the source (Ferryman and Shahrokni, 2009).
OPENTRAJ names a checkout of crowdbotp/OpenTraj, which has the boxes that Anton Milan drew.
"""

import os
from pathlib import Path
from xml.etree import ElementTree

import av

VIDEO = Path("/usr/share/doc/opencv-doc/examples/data/vtest.avi")
_BOXES = "datasets/PETS-2009/data/annotations/PETS2009-S2L1.xml"


def write_sequence(folder: Path) -> Path:
    for part in ("img1", "gt"):
        (folder / part).mkdir(parents=True)
    with av.open(VIDEO) as video:
        for number, frame in enumerate(video.decode(video=0), 1):
            frame.to_image().save(folder / "img1" / f"{number:06}.jpg", quality=95)  # type: ignore[no-untyped-call]
    with (folder / "gt/gt.txt").open("w") as truth:
        for moment in ElementTree.parse(Path(os.environ["OPENTRAJ"], _BOXES)).iter("frame"):
            for person in moment.iter("object"):
                x, y, w, h = (float(person[0].attrib[key]) for key in ("xc", "yc", "w", "h"))
                place = int(moment.attrib["number"]) + 1, person.attrib["id"], x - w / 2, y - h / 2
                print(*place, w, h, 1, sep=",", file=truth)
    return folder
