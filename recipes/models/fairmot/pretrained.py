"""A backbone from timm."""

import torch
from torch import Tensor, nn

STRIDES = (4, 8, 16)


class TimmFeatures(nn.Module):
    """Frames in [0, 1] to one map for each of `STRIDES`, with so many channels as `widths` says."""

    mean: Tensor
    std: Tensor

    def __init__(self, name: str, widths: tuple[int, int, int], *, pretrained: bool) -> None:
        import timm  # here, as it takes seconds to load

        super().__init__()
        try:
            strides = timm.create_model(name, features_only=True).feature_info.reduction()
        except RuntimeError as error:
            raise ValueError(f"timm has no backbone {name!r}: {error}") from None
        if not set(STRIDES) <= set(strides):
            raise ValueError(f"{name} has maps at strides {strides}, and FairMOT needs {STRIDES}")
        stages = [strides.index(stride) for stride in STRIDES]
        self.net = timm.create_model(name, pretrained, features_only=True, out_indices=stages)
        if str(getattr(self.net, "output_fmt", "")).endswith("NHWC"):
            raise ValueError(f"{name} gives its channels last: choose a convolutional backbone")
        for field in ("mean", "std"):
            self.register_buffer(field, torch.tensor(self.net.pretrained_cfg[field]).view(3, 1, 1))
        self.narrow = nn.ModuleList(
            nn.Sequential(nn.Conv2d(given, wanted, 1, bias=False), nn.BatchNorm2d(wanted))
            for given, wanted in zip(self.net.feature_info.channels(), widths, strict=True)
        )

    def forward(self, frames: Tensor) -> list[Tensor]:
        maps = self.net((frames - self.mean) / self.std)
        return [narrow(one) for narrow, one in zip(self.narrow, maps, strict=True)]
