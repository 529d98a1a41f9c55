"""Planted pipeline faults, alone and together, and the graph's resize against Pillow's."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from torchbook.recipes.deploy.preprocessing import Preprocess, explain_difference

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def photo(seed, height=96, width=96):
    """Coarse shapes that the channels partly share, and fine grain, as a photograph has."""
    random = torch.Generator().manual_seed(seed)
    shapes = torch.rand(1, 1, 6, 6, generator=random) + torch.rand(1, 3, 6, 6, generator=random) / 2
    smooth = F.interpolate(shapes, (height, width), mode="bicubic")[0]
    return (smooth / 2 + torch.rand(3, height, width, generator=random) / 8).clamp(0, 1)


def normal(image):
    return (image - torch.tensor(MEAN)[:, None, None]) / torch.tensor(STD)[:, None, None]


FAULTS = {
    "channels": lambda x: x.flip(0),
    "orientation": lambda x: x.rot90(1, (1, 2)),
    "scale": lambda x: x * 255,
    "layout": lambda x: x.permute(1, 2, 0),
}


@pytest.mark.parametrize("seed", range(3))
def test_every_mix_of_faults_is_named_exactly(seed):
    for count in range(5):
        for kinds in itertools.combinations(FAULTS, count):
            actual = expected = normal(photo(seed))
            for kind in kinds:
                actual = FAULTS[kind](actual)
            assert {one.kind for one in explain_difference(expected[None], actual.numpy())} == {
                *kinds
            }


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda x: x, "between 0 and 1"),
        (lambda x: (x * 255).round().byte(), "not divided by 255, nor normalised"),
        (lambda x: x / torch.tensor(STD)[:, None, None], "Another mean was subtracted"),
        (lambda x: x * 2 - 1, "other numbers: the channels are 0.458 x -0.03,"),
        (lambda x: normal(x).permute(1, 2, 0).reshape(3, 96, 96), "needed a transpose"),
        (lambda x: normal(x).rot90(3, (1, 2)), "turned by 270 degrees"),
        (lambda x: normal(x.flip(0)), "one side is BGR"),
        (lambda x: normal(x).flip(2), "is mirrored"),
        (lambda x: normal(x)[[1, 2, 0]], "in the order (2, 0, 1)"),
        (lambda x: normal(F.avg_pool2d(x, 2)), "size is (48, 48)"),
        (lambda x: normal(photo(9)), "other pictures"),
        (lambda x: normal(F.interpolate(x[None, :, 4:-4, 4:-4], 96)[0]), "another crop"),
    ],
)
def test_the_words_name_the_cause(spoil, words):
    (difference,) = explain_difference(normal(photo(0)), spoil(photo(0)))
    assert words in str(difference)


def test_a_resize_without_antialiasing_is_named():
    large = photo(0, 400, 400)[None]
    smooth, rough = (
        F.interpolate(large, 96, mode="bilinear", antialias=aa) for aa in (True, False)
    )
    assert [one.kind for one in explain_difference(smooth, rough)] == ["resizing"]


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize(
    ("height", "width", "box"), [(100, 161, (40, 10, 120, 90)), (50, 20, (2, 17, 18, 33))]
)
def test_the_module_equals_pillow_to_a_grey_level(mode, height, width, box):
    pixels = (photo(1, height, width) * 255).byte().permute(1, 2, 0)
    resized = (
        Image.fromarray(pixels.numpy()).crop(box).resize((32, 32), Image.Resampling[mode.upper()])
    )
    wanted = normal(torch.from_numpy(np.array(resized)).permute(2, 0, 1) / 255)
    for bgr in (False, True):
        module = Preprocess(32, mean=MEAN, std=STD, crop=0.8, mode=mode, bgr=bgr)
        found = module((pixels.flip(2) if bgr else pixels)[None])[0]
        torch.testing.assert_close(found, wanted, rtol=0, atol=1.2 / 255 / min(STD))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: explain_difference(*[photo(0)[:1].repeat(3, 1, 1)] * 2), "too grey"),
        (lambda: explain_difference(*[torch.ones(3, 32, 32)] * 2), "too plain"),
        (lambda: explain_difference(photo(0), torch.ones(2, 3, 9, 9)), "actual must be one image"),
        (lambda: explain_difference(photo(0) / 0, photo(0)), "expected holds NaN"),
        (lambda: Preprocess(8, mean=MEAN, std=STD, crop=87), "share"),
        (lambda: Preprocess(8, mean=MEAN, std=STD)(photo(0)[None]), "must be uint8"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_wrong_scale_is_given_for_each_channel():
    image = photo(0)
    (found,) = explain_difference(image, normal(image))
    for mean, std in zip(MEAN, STD, strict=True):
        assert f"{1 / std:.3g} x {-mean / std:+.3g}" in str(found)


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("turns", [1, 2, 3])
def test_every_exif_orientation_is_named(turns, mirrored):
    actual = (photo(0).flip(2) if mirrored else photo(0)).rot90(turns, (1, 2))
    (difference,) = explain_difference(photo(0), actual)
    assert f"{90 * turns} degrees" in str(difference)
    assert ("mirrored" in str(difference)) == mirrored


def test_the_expected_image_may_have_its_channels_last():
    image = photo(0, 64, 96)
    last = image.permute(1, 2, 0)
    assert explain_difference(last, last) == []
    assert [one.kind for one in explain_difference(last, image)] == ["layout"]


def test_a_bicubic_resize_does_not_overshoot_black_or_white():
    images = torch.zeros(1, 8, 8, 3, dtype=torch.uint8)
    images[:, 4:] = 255
    result = Preprocess(16, mean=[0] * 3, std=[1] * 3, mode="bicubic")(images)
    assert (result.min(), result.max()) == (0, 1)
