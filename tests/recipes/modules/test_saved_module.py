import pytest
import torch

from torchbook.recipes.modules.saved_module import SavedModule


class Net(SavedModule):
    def __init__(self, *, classes=("cat", "dog")):
        super().__init__(classes=classes)
        self.classes, self.head = classes, torch.nn.Linear(3, len(classes))


def test_the_options_come_back_with_the_weights(tmp_path):
    model = Net(classes=("hen", "owl"))
    model.save(tmp_path / "net.pt")
    again = Net.load(tmp_path / "net.pt")
    assert again.classes == ("hen", "owl") and not again.training
    assert torch.equal(again.head.weight, model.head.weight)


def test_a_plain_state_dict_and_format_1_open(tmp_path):
    weights = Net().state_dict()
    first = {"format": 1, "options": {"classes": ("a", "b")}, "weights": weights}
    for stored, classes in [(weights, ("cat", "dog")), (first, ("a", "b"))]:
        torch.save(stored, tmp_path / "net.pt")
        model = Net.load(tmp_path / "net.pt")
        assert model.classes == classes and torch.equal(model.head.bias, weights["head.bias"])


def test_a_file_is_replaced_only_on_request(tmp_path):
    (tmp_path / "net.pt").write_text("mine")
    with pytest.raises(FileExistsError):
        Net().save(tmp_path / "net.pt")
    assert (tmp_path / "net.pt").read_text() == "mine"
    Net().save(tmp_path / "net.pt", overwrite=True)
    assert Net.load(tmp_path / "net.pt").classes == ("cat", "dog")


@pytest.mark.parametrize(
    "stored",
    [
        b"",
        b"some text",
        torch.zeros(2),
        Net(),
        {"weight": torch.zeros(2)},
        {"format": 2, "options": {}, "weights": Net().state_dict()},
        {"format": 1, "options": {"width": 3}, "weights": {}},
    ],
    ids=range(7),
)
def test_another_file_is_refused(tmp_path, stored):
    file = tmp_path / "net.pt"
    file.write_bytes(stored) if isinstance(stored, bytes) else torch.save(stored, file)
    with pytest.raises(ValueError, match=r"net\.pt holds no Net"):
        Net.load(file)
