import av
import pytest
from torchvision.utils import save_image

from torchbook.recipes.models.fairmot import FairMOT, make_video, write_mot


@pytest.fixture
def footage(tmp_path):
    """A MOTChallenge folder, with its frames as a video too."""
    video, folder = make_video(5, length=10), tmp_path / "我的 street"
    write_mot(video.truth, folder / "gt" / "gt.txt")
    (folder / "img1").mkdir()
    with av.open(folder / "street.mkv", "w") as output:
        stream = output.add_stream("ffv1", 10, width=160, height=96, pix_fmt="bgr0")
        for number, frame in enumerate(video.frames, 1):
            save_image(frame / 255, folder / "img1" / f"{number:06}.png")
            output.mux(stream.encode(av.VideoFrame.from_ndarray(frame.permute(1, 2, 0).numpy())))
        output.mux(stream.encode())
    return folder


def test_parameters_take_effect(run_page, tmp_path, footage):
    boxes = tmp_path / "我的 boxes.txt"
    boxes.write_bytes(
        b"frame id x y w h\r\n1 -1 10 20 30 60\r\n2 -1 12 20 30 60\r\n5 -1 16 20 30 60\r\n"
    )

    def kept(_):
        names = {file.name for file in tmp_path.glob("fairmot/*")}
        return names == {"fairmot.pt", "fairmot.onnx", "tracks.txt"}

    run_page(
        "fairmot",
        video=(7, "Video 7:"),
        test_size=(1, "On 1 videos"),
        mot_file=(str(boxes), "我的 boxes.txt: 3 boxes make 1 tracks"),
        data=(str(footage), "5 frames to train on"),
        backbone=("timm:resnet18", "Trained timm:resnet18"),
        video_file=(str(footage / "street.mkv"), "street.mkv has"),
        steps=(3, "for 3 steps"),
        use_trained=(True, "trained here"),
        output_dir=(str(tmp_path), kept),
    )
    assert FairMOT.load(tmp_path / "fairmot_own/fairmot.pt").options["backbone"] == "resnet18"
    with av.open(tmp_path / "fairmot_own/tracked.mp4") as tracked:
        assert len(list(tracked.decode(video=0))) == 10
