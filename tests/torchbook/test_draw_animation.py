import base64
import hashlib
import io

import numpy as np
import pytest
from matplotlib.colors import to_rgb
from PIL import Image

from torchbook import draw
from torchbook.content.records import KEY
from torchbook.draw.animation import encode
from torchbook.draw.style import FILLS


def moving_square(grain=0.0):
    frames = 0.4 + np.random.default_rng(0).uniform(0, grain, (6, 3, 40, 60))
    for time, frame in enumerate(frames):
        frame[:, 10:20, 10 * time : 10 * time + 10] = np.reshape([1, 0, 0], (3, 1, 1))
    return frames


def played(png):
    """What a viewer shows below the titles, frame by frame."""
    picture, frames = Image.open(io.BytesIO(png)), []
    for time in range(picture.n_frames):
        picture.seek(time)
        frames.append(np.asarray(picture.convert("RGB"))[-40:].transpose(2, 0, 1) / 255)
    return np.stack(frames)


def test_clips_play_side_by_side_in_a_loop():
    clip = moving_square()
    png = encode({"forwards": clip, "backwards": clip[::-1]}, 20, 0)
    assert np.allclose(played(png)[..., :60], clip, atol=0.03)
    assert np.allclose(played(png)[..., -60:], clip[::-1], atol=0.03)
    info = Image.open(io.BytesIO(png)).info
    assert (info["loop"], info["duration"]) == (0, 50)


def test_grain_is_dropped_and_motion_is_not():
    clip = moving_square(grain=0.1)
    small, full = (encode({"": clip}, 10, noise) for noise in (0.11, 0))
    assert len(small) < len(full) / 2
    assert np.allclose(played(small), clip, atol=0.15)


def test_the_output_is_a_recorded_figure(monkeypatch):
    shown = []
    monkeypatch.setattr("IPython.display.display", lambda data, **k: shown.append((data, k)))
    draw.animate({"a": moving_square()}, alt="A square")
    ((data, options),) = shown
    digest = hashlib.sha256(base64.b64decode(data["image/png"])).hexdigest()[:16]
    assert options["metadata"][KEY] == {"figure": {"sha256": digest}}
    assert options["metadata"]["image/png"] == {"width": 60, "alt": "A square"}
    assert data["text/plain"] == "<A square 6 frames>"

    draw.stills({"a": moving_square()[2]}, alt="A square")
    assert np.allclose(
        played(base64.b64decode(shown[1][0]["image/png"])), moving_square()[2:3], atol=0.03
    )


def test_a_box_lies_where_it_is_told_to():
    picture = draw.boxed(np.zeros((3, 20, 30)), [((4, 8, 14, 12), "", 1)], zoom=2)
    ys, xs = picture.any(0).nonzero()
    assert picture.shape == (3, 40, 60)
    assert (xs.min(), ys.min(), xs.max(), ys.max()) == (8, 16, 27, 23)
    assert np.allclose(picture[:, 16, 8], to_rgb(FILLS[1]))
    assert draw.boxed(np.zeros((3, 20, 30)), [((4, 8, 14, 12), 7, 1)], zoom=2)[:, :16].any()


def test_bad_clips_are_refused():
    with pytest.raises(ValueError, match=r"one length.*\[2, 6\]"):
        encode({"a": moving_square(), "b": moving_square()[:2]}, 10, 0)
    with pytest.raises(ValueError, match=r"\(3, H, W\), not \(4, 4\)"):
        encode({"a": [np.zeros((4, 4))]}, 10, 0)
