"""Find the outline of the text, and straighten it with a thin-plate spline.

Points are (x, y), from -1 to 1 between the image's outer edges: `align_corners=False`.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

INPUT_SIZE, LOCALISATION_SIZE, RECTIFIED_SIZE = (64, 256), (32, 64), (32, 100)
POINTS = 20


def border_points() -> Tensor:
    """Where the control points end up: along the top, then along the bottom. (POINTS, 2)"""
    x, y = torch.linspace(-0.9, 0.9, POINTS // 2), torch.tensor([-0.75, 0.75])
    return torch.cartesian_prod(y, x).flip(1)


def pixel_centres(height: int, width: int) -> Tensor:
    """(height, width, 2)"""
    x, y = ((2 * torch.arange(size) + 1) / size - 1 for size in (width, height))
    return torch.stack(torch.meshgrid(x, y, indexing="xy"), -1)


def spline_weights(anchors: Tensor, queries: Tensor) -> Tensor:
    """(Q, K) weights: the spline that takes K `anchors` to `points` takes the Q `queries` to
    `weights @ points`."""

    def basis(at: Tensor) -> Tensor:
        squared = (at.double()[:, None] - anchors.double()).square().sum(-1)
        return torch.cat([torch.xlogy(squared, squared), F.pad(at.double(), (1, 0), value=1)], 1)

    count, at_anchors = len(anchors), basis(anchors)
    # The last three rows keep the bending part free of any affine map.
    system = torch.cat([at_anchors, F.pad(at_anchors[:, count:].T, (0, 3))])
    inverse: Tensor = torch.linalg.inv(system)
    return (basis(queries) @ inverse[:, :count]).to(queries.dtype)


def conv_block(
    inputs: int,
    outputs: int,
    kernel: int | tuple[int, int] = 3,
    stride: int | tuple[int, int] = 1,
    padding: int | tuple[int, int] = 1,
) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, padding, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


class Rectifier(nn.Module):
    """With `learned=False` the points stay on the border, and it only resizes: the ablation."""

    border: Tensor
    weights: Tensor

    def __init__(self, *, learned: bool = True, channels: int = 1) -> None:
        super().__init__()
        weights = spline_weights(border_points(), pixel_centres(*RECTIFIED_SIZE).flatten(0, 1))
        self.register_buffer("border", border_points(), persistent=False)
        self.register_buffer("weights", weights, persistent=False)
        self.localise = self._localisation_network(channels) if learned else None

    @staticmethod
    def _localisation_network(channels: int) -> nn.Sequential:
        offsets = nn.Linear(128, 2 * POINTS)
        # Training starts from the undistorted image, as random points would tear it apart.
        nn.init.zeros_(offsets.weight)
        nn.init.zeros_(offsets.bias)
        return nn.Sequential(
            conv_block(channels, 16, 4, 2),
            conv_block(16, 32, 3, 2),
            conv_block(32, 48, 3, 2),
            conv_block(48, 64, 3, 2),
            nn.Flatten(),
            nn.Linear(64 * 2 * 4, 128),
            nn.ReLU(),
            offsets,
        )

    def control_points(self, images: Tensor) -> Tensor:
        """(N, C, 64, 256) -> (N, POINTS, 2)"""
        if self.localise is None:
            return self.border.expand(images.shape[0], -1, -1)
        shrink = INPUT_SIZE[0] // LOCALISATION_SIZE[0], INPUT_SIZE[1] // LOCALISATION_SIZE[1]
        offsets: Tensor = self.localise(F.avg_pool2d(images, shrink))
        return self.border + 0.25 * offsets.view(-1, POINTS, 2)

    def sample(self, images: Tensor, points: Tensor) -> Tensor:
        """(N, C, 32, 100): what lies between `points`, straightened."""
        grid = (points.transpose(1, 2) @ self.weights.T).transpose(1, 2)
        grid = grid.reshape(-1, *RECTIFIED_SIZE, 2)
        return F.grid_sample(images, grid, padding_mode="border", align_corners=False)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        points = self.control_points(images)
        return self.sample(images, points), points
