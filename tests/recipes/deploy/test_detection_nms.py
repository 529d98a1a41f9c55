"""The module and its file, against torchvision's `nms` on one image and class at a time."""

import io

import pytest
import torch
import torchvision

from torchbook.recipes.deploy.detection_nms import BatchedNms, letterbox

NMS = BatchedNms(least_score=0.6, iou=0.3, most=12)


def proposals(seed, batch, count):
    random = torch.Generator().manual_seed(seed)
    corners = torch.rand(batch, count, 2, generator=random) * 40
    boxes = torch.cat(
        [corners, corners + 5 + torch.rand(batch, count, 2, generator=random) * 30], 2
    )
    scores = torch.rand(batch, count, 3, generator=random)
    scores[0] *= 0.5 + seed % 2 / 2  # every other seed, the first image has no detection
    return boxes, scores


def plainly(boxes, scores):
    found = []
    for label, column in enumerate(scores.T):
        kept = torchvision.ops.nms(boxes, column, 0.3).tolist()
        found += [(float(column[n]), label, boxes[n].tolist()) for n in kept if column[n] > 0.6]
    return sorted(found, reverse=True)[:12]


@pytest.fixture(scope="module")
def session():
    runtime = pytest.importorskip("onnxruntime")
    names, file = ["all_boxes", "all_scores"], io.BytesIO()
    axes = {name: {0: "batch", 1: "count"} for name in names}
    torch.onnx.export(
        NMS, proposals(1, 2, 9), file, dynamo=False, input_names=names, dynamic_axes=axes
    )
    return runtime.InferenceSession(file.getvalue(), providers=["CPUExecutionProvider"])


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("batch", "count"), [(1, 1), (3, 5), (2, 80)])
def test_module_and_file_equal_torchvision(session, seed, batch, count):
    boxes, scores = proposals(seed, batch, count)
    from_file = session.run(None, {"all_boxes": boxes.numpy(), "all_scores": scores.numpy()})
    for counts, *parts in (NMS(boxes, scores).values(), from_file):
        for row in range(batch):
            wanted = plainly(boxes[row], scores[row])
            found = list(zip(*(parts[n][row].tolist() for n in (1, 2, 0)), strict=True))
            assert counts[row] == len(wanted)
            assert found == wanted + [(0, -1, [0] * 4)] * (12 - len(wanted))


@pytest.mark.parametrize(("height", "width"), [(300, 451), (201, 64), (30, 30)])
def test_a_box_comes_back_through_the_letterbox(height, width):
    image = torch.zeros(1, height, width)
    image[:, 10:24, 6:28] = 1
    boxed, placement = letterbox(image, 333, fill=-1)
    rows, columns = (boxed[0] > 0.5).nonzero().T
    corners = torch.stack([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
    assert boxed.shape == (1, 333, 333)
    assert (boxed >= 0).sum() == placement.resized[0] * placement.resized[1]
    assert placement.back(corners).tolist() == pytest.approx([6, 10, 28, 24], abs=0.8)
    assert placement.back(torch.tensor([-9.0, -9, 999, 999])).tolist() == [0, 0, width, height]


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="between 0 and 1"):
        BatchedNms(iou=50)
    with pytest.raises(ValueError, match="batch, N, 4"):
        NMS(torch.ones(5, 4), torch.ones(5, 3))
    with pytest.raises(ValueError, match="one float image"):
        letterbox(torch.ones(3, 4, 4).byte(), 8)
