import av
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw

from torchbook.recipes.models.fairmot import (
    FairMOT,
    detect,
    fitting_scale,
    read_sequences,
    track_video,
    train,
)
from torchbook.recipes.models.fairmot.model import Maps
from torchbook.recipes.models.fairmot.stills import OUTFITS, SIDE, Stills

BACKBONE = "test_resnet"
COLOURS = {7: (200, 0, 0), 9: (0, 0, 200)}


def box_of(who, frame):
    return (20 + 3 * frame, 30, 52 + 3 * frame, 158) if who == 7 else (250, 60, 290, 188)


def write_sequence(folder, length=5):
    for part in ("img1", "gt"):
        (folder / part).mkdir(parents=True)
    rows = ["1,3,0,0,5,5,0,7,1"]
    for frame in range(1, length + 1):
        picture = Image.new("RGB", (320, 200), "white")
        for who, colour in COLOURS.items():
            x1, y1, x2, y2 = box_of(who, frame)
            ImageDraw.Draw(picture).rectangle((x1, y1, x2 - 1, y2 - 1), colour)
            rows.append(f"{frame},{who},{x1},{y1},{x2 - x1},{y2 - y1},1,1,0.8")
        picture.save(folder / "img1" / f"{frame}.png")
    (folder / "gt" / "gt.txt").write_text("\n".join(rows))
    return folder


def test_sequences_are_found_and_halved_with_each_box_on_its_frame(tmp_path):
    write_sequence(tmp_path / "train" / "b", 11)
    write_sequence(tmp_path / "train" / "a")
    (tmp_path / "train/a/img1/._1.png").touch()
    for folder, names in [("", "ab"), ("train", "ab"), ("train/b", "b")]:
        assert [clip.name for clip in read_sequences(tmp_path / folder)] == list(names)
    (clip,) = read_sequences(tmp_path / "train/b")
    assert fitting_scale([clip]) == 48 / 128 and set(clip.truth.ids) == {7, 9}
    assert [(len(half.files), len(half.truth)) for half in clip.halves()] == [(5, 10), (6, 12)]
    for half in clip.halves():
        for number, frame in enumerate(half.frames(), 1):
            assert (frame[1, 40] == 0).nonzero()[0] == half.truth.at(number).boxes[0, 0]


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("img1/2.png", None, "3.png in the place of frame 2"),
        ("img1/0.png", "", "0.png in the place of frame 1"),
        ("img1/last.png", "", "named by its number"),
        ("gt/gt.txt", None, "no MOTChallenge sequence"),
        ("gt/gt.txt", "6,1,0,0,5,5", "a box in frame 6, and img1 ends at 5"),
        ("gt/gt.txt", "1,1,0,0,5,5\n1,1,9,0,5,5", "its own id"),
        ("gt/gt.txt", "1,-1,0,0,5,5", "its own id"),
        ("gt/gt.txt", "1,1,0,0,5,5,0", "no box that counts"),
        ("gt/gt.txt", "1,1,0,0,x,5", "street: gt.txt, line 1"),
    ],
)
def test_a_bad_sequence_is_named(tmp_path, name, content, message):
    file = write_sequence(tmp_path / "street") / name
    file.unlink() if content is None else file.write_text(content)
    with pytest.raises(ValueError, match=message):
        read_sequences(tmp_path)


def test_a_window_has_each_box_on_its_person_and_each_clip_its_own_people(tmp_path):
    for name in "ab":
        write_sequence(tmp_path / name)
    stills, rng, met = Stills(read_sequences(tmp_path), 0.5), np.random.default_rng(0), set()
    for _ in range(40):
        pixels, boxes, identities = stills(rng)
        for box, who in zip(boxes, (identities // OUTFITS).tolist(), strict=True):
            own, other = (pixels[2], pixels[0]) if who % 2 else (pixels[0], pixels[2])
            ys, xs = ((other < 40) & (own > 100)).nonzero().T
            drawn = torch.stack([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1])
            assert (box.clamp(0, SIDE) - drawn).abs().max() <= 2
            assert 64 * 0.64 < box[3] - box[1] < 64 * 2.01
            met.add(who)
    assert met == set(range(stills.identities // OUTFITS)) == {0, 1, 2, 3}


def test_a_dark_coat_is_dyed_and_keeps_its_colour_for_one_identity(tmp_path, monkeypatch):
    monkeypatch.setitem(COLOURS, 7, (0, 0, 0))
    stills, coats = Stills(read_sequences(write_sequence(tmp_path / "a")), 0.5), {}
    rng = np.random.default_rng(0)
    for _ in range(120):
        pixels, boxes, identities = stills(rng)
        for (x1, y1, x2, y2), who in zip(boxes.tolist(), identities.tolist(), strict=True):
            if who < OUTFITS and y1 > 0:
                head, coat = (
                    pixels[:, int(y1 + share * (y2 - y1)), int((x1 + x2) / 2)].float()
                    for share in (0.08, 0.35)
                )
                assert not head.any()
                coats.setdefault(who, []).append(F.normalize(coat, dim=0))
    assert not torch.stack(coats.pop(0)).any() and len(coats) > 8
    assert all((torch.stack(seen) @ seen[0] > 0.99).all() for seen in coats.values())
    firsts = torch.stack([seen[0] for seen in coats.values()])
    assert (firsts @ firsts.T).mean() < 0.85


def test_a_timm_backbone_trains_more_gently_and_comes_back_from_its_file(tmp_path):
    torch.manual_seed(0)
    model = FairMOT(backbone=BACKBONE, pretrained=False, scale=0.5)
    before = {name: weight.clone() for name, weight in model.named_parameters()}
    list(train(model, 1, data=read_sequences(write_sequence(tmp_path / "a"))))
    moved = {name: (w - before[name]).abs().max().item() for name, w in model.named_parameters()}
    assert moved["timm.net.conv1.0.weight"] == pytest.approx(6e-4, rel=0.1)
    assert moved["up4.0.weight"] == pytest.approx(6e-3, rel=0.1)

    model.save(tmp_path / "model.pt")
    again, frames, seen = FairMOT.load(tmp_path / "model.pt"), torch.rand(1, 3, 32, 48), []
    again.timm.net.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    assert again.scale == 0.5 and again(frames).heat.shape == (1, 1, 8, 12)
    torch.testing.assert_close(again(frames), model(frames), atol=1e-4, rtol=1e-4)
    mean, std = (torch.tensor(again.timm.net.pretrained_cfg[key]) for key in ("mean", "std"))
    torch.testing.assert_close(seen[0][0, :, 0, 0], (frames[0, :, 0, 0] - mean) / std)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"backbone": "resnet19"}, "timm has no backbone 'resnet19'"),
        ({"backbone": "test_vit"}, "has maps at strides"),
        ({"scale": 0}, "scale must be"),
    ],
)
def test_an_unfit_backbone_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        FairMOT(pretrained=False, **options)


class FindsRed(FairMOT):
    """One box of 16 x 32 pixels, at the middle of whatever is red."""

    def forward(self, frames):
        red = F.avg_pool2d((frames[:, :1] - frames[:, 1:2] > 0.5).float(), 4)
        heat, ones = torch.full_like(red, -9), torch.ones_like(red).repeat(1, 2, 1, 1)
        for one, where in zip(heat, red, strict=True):
            one[0][tuple(where[0].nonzero().float().mean(0).long())] = 9
        return Maps(heat, ones * torch.tensor([4, 8])[:, None, None], ones / 2, ones)


def test_boxes_are_in_the_frames_pixels_whatever_the_scale():
    frames = torch.zeros(1, 3, 120, 200, dtype=torch.uint8)
    frames[0, 0, 40:48, 160:168] = 255
    assert detect(FindsRed(scale=0.5).eval(), frames)[0].boxes.tolist() == [[148, 12, 180, 76]]


@pytest.fixture
def video(tmp_path):
    """Of odd size, and with a name that FFmpeg would take for an address."""
    with (
        (tmp_path / "take:1.mkv").open("wb") as file,
        av.open(file, "w", format="matroska") as output,
    ):
        stream = output.add_stream("ffv1", 12, width=97, height=65, pix_fmt="bgr0")
        for frame in range(6):
            pixels = np.zeros((65, 97, 3), np.uint8)
            pixels[32:36, 20 + 4 * frame : 24 + 4 * frame, 0] = 255
            output.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        output.mux(stream.encode())
    return tmp_path / "take:1.mkv"


def test_a_video_comes_back_with_a_box_around_its_one_track(video, tmp_path):
    tracks = track_video(FindsRed().eval(), video, tmp_path / "out.mp4")
    assert tracks.frames.tolist() == [1, 2, 3, 4, 5, 6] and set(tracks.ids) == {1}
    assert np.allclose(tracks.boxes[-1], [34, 18, 50, 50], atol=1)
    with av.open(tmp_path / "out.mp4") as written:
        assert written.streams.video[0].average_rate == 12
        frames = [frame.to_ndarray(format="rgb24") for frame in written.decode(video=0)]
    assert len(frames) == 6 and frames[0].shape == (66, 98, 3)
    for frame, left in zip(frames, tracks.boxes[:, 0].astype(int), strict=True):
        assert frame[40, left - 1 : left + 2, 1].max() > 100 > frame[40, left + 5, 1]


def test_a_bad_video_leaves_no_file_and_no_file_is_lost(video, tmp_path):
    model, mine = FindsRed().eval(), tmp_path / "mine.mp4"
    mine.write_text("not a video")
    for source, overwrite in [(video, False), (mine, True)]:
        with pytest.raises(FileExistsError):
            track_video(model, source, mine, overwrite=overwrite)
    with pytest.raises(ValueError, match=r"mine\.mp4 cannot be read as a video"):
        track_video(model, mine, tmp_path / "out.mp4")
    (empty := tmp_path / "empty.mp4").touch()
    with pytest.raises(ValueError, match="is empty"):
        track_video(model, empty, tmp_path / "out.mp4")
    with pytest.raises(ValueError, match=r"must end in \.mp4"):
        track_video(model, video, tmp_path / "out.avi")
    assert set(tmp_path.iterdir()) == {video, mine, empty} and mine.read_text() == "not a video"
    assert len(track_video(model, video, mine, threshold=1, overwrite=True)) == 0
