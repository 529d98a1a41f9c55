"""FairMOT: one network detects and describes objects, and an online tracker links them.

    tracks = track(detect(model, frames))        # frames: (T, 3, H, W) uint8
    write_mot(tracks, "result.txt")
    list(train(model, 4000, data=read_sequences("MOT17/train")))
    track_video(model, "street.mp4", "tracked.mp4")

After Zhang and others, "FairMOT: On the Fairness of Detection and Re-Identification in Multiple
Object Tracking" (2021).
"""

from .boxes import Detections, Tracks
from .decoding import decode, detect
from .losses import JointLoss, make_targets
from .model import FairMOT
from .mot_text import read_mot, write_mot
from .scoring import score
from .sequences import Clip, fitting_scale, read_sequences
from .tracker import Tracker, track
from .training import train
from .video_files import track_video
from .videos import make_video

__all__ = [
    "Clip",
    "Detections",
    "FairMOT",
    "JointLoss",
    "Tracker",
    "Tracks",
    "decode",
    "detect",
    "fitting_scale",
    "make_targets",
    "make_video",
    "read_mot",
    "read_sequences",
    "score",
    "track",
    "track_video",
    "train",
    "write_mot",
]
