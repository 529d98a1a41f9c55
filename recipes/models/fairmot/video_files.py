"""Track a video file, and write it back with its boxes."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

import av
from av.video.stream import VideoStream
from PIL import Image, ImageColor, ImageDraw, ImageFont
from torch import Tensor
from torchvision.transforms.functional import pil_to_tensor

from ...environment.scratch_beside import replacing
from .boxes import Tracks
from .decoding import THRESHOLD, detect
from .model import FairMOT
from .tracker import Tracker


def with_boxes(picture: Image.Image, tracks: Tracks) -> Image.Image:
    """A copy with each box and its id. An id keeps its colour from frame to frame."""
    marked, size = picture.copy(), max(10, picture.height // 36)
    pen, font = ImageDraw.Draw(marked), ImageFont.load_default(size)
    for who, (left, top, right, bottom) in zip(tracks.ids, tracks.boxes, strict=True):
        colour = ImageColor.getrgb(f"hsl({who * 137 % 360}, 100%, 60%)")
        pen.rectangle((left, top, max(left, right), max(top, bottom)), None, colour, size // 8)
        pen.text((left, top), str(who), colour, font, "lb", stroke_width=1, stroke_fill="black")
    return marked


def _pictures(stream: VideoStream) -> Iterator[Image.Image]:
    """Upright, though a phone stores them on their side."""
    assert isinstance(stream.container, av.container.InputContainer)
    for frame in stream.container.decode(stream):
        yield Image.fromarray(frame.to_ndarray(format="rgb24")).rotate(frame.rotation, expand=True)


def _write_tracked(follow: Callable[[Tensor], Tracks], source: VideoStream, file: Path) -> Tracks:
    found = list[Tracks]()
    with av.open(file, "w", format="mp4") as output:
        stream = output.add_stream("libx264", source.average_rate or source.guessed_rate)
        for picture in _pictures(source):
            if not found:  # H.264 takes even sizes only
                stream.width, stream.height = (side + side % 2 for side in picture.size)
            found.append(follow(pil_to_tensor(picture)))
            marked = with_boxes(picture, found[-1])
            output.mux(stream.encode(av.VideoFrame.from_image(marked)))  # type: ignore[no-untyped-call]
        if not found:
            raise ValueError("The video has no frame")
        output.mux(stream.encode())
    return Tracks.joined(found)


def track_video(
    model: FairMOT,
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    *,
    tracker: Tracker | None = None,
    threshold: float = THRESHOLD,
    overwrite: bool = False,
) -> Tracks:
    """The tracks in any video that FFmpeg reads. One frame is in memory at a time.

    `destination` becomes an MP4 file with the boxes drawn in, at the source's mean frame rate and
    without sound. It appears whole or not at all, and if it exists, FileExistsError is raised.
    A source that cannot be read raises ValueError.
    """
    if Path(destination).exists() and (not overwrite or Path(destination).samefile(source)):
        raise FileExistsError(f"{destination} exists; overwrite=True replaces any but the source")
    if Path(destination).suffix.lower() != ".mp4":
        raise ValueError(f"{destination} must end in .mp4")
    if not Path(source).stat().st_size:
        raise ValueError(f"{source} is empty")
    update = (Tracker() if tracker is None else tracker).update

    def follow(frame: Tensor) -> Tracks:
        return update(detect(model, frame[None], threshold=threshold)[0])

    # An open file, since FFmpeg would take a name with a colon for a network address.
    with Path(source).open("rb") as file, replacing(destination) as draft:
        try:
            with av.open(file, "r") as video:
                if not video.streams.video:
                    raise ValueError(f"{source} has no picture")
                return _write_tracked(follow, video.streams.video[0], draft)
        except (av.InvalidDataError, av.EOFError) as error:
            raise ValueError(f"{source} cannot be read as a video: {error.strerror}") from None
