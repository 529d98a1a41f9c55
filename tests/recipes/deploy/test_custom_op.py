import importlib.util
import inspect
import math
import random
from fractions import Fraction

import onnx
import pytest
import torch

from torchbook.recipes.deploy.custom_op import TRANSLATIONS, Requantize

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def accumulators(*shape):
    """Of every magnitude, with both ends of int32."""
    x = torch.randint(-(2**31), 2**31, shape) >> torch.randint(0, 32, shape)
    x[..., 0], x[..., -1] = -(2**31), 2**31 - 1
    return x.int()


@pytest.mark.parametrize("seed", range(20))
def test_matches_exact_fractions(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    scales = [2 ** rng.uniform(-32, 3), 2.0 ** -rng.randint(1, 4), 1 - 2**-40]
    zero_point = rng.randint(-128, 127)
    layer, x = Requantize(scales, zero_point=zero_point), accumulators(1, 3, 200)
    for channel, row in enumerate(layer(x)[0].tolist()):
        scale = Fraction(int(layer.multiplier[channel]), 2 ** int(layer.shift[channel]))
        assert float(scale) == pytest.approx(scales[channel], rel=2**-30, abs=0)
        exact = [math.floor(n * scale + Fraction(1, 2)) for n in x[0, channel].tolist()]
        assert row == [min(max(n + zero_point, -128), 127) for n in exact]


@pytest.mark.parametrize("dynamo", [True, False])
def test_the_file_is_bit_exact_at_other_sizes(dynamo, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    torch.manual_seed(0)
    scales = [2**-32, 1e-7, 0.0123, 0.5, 1, 3.7, 2**31 - 1]
    layer, file = Requantize(scales, zero_point=-7).eval(), tmp_path / "model.onnx"
    axes = {0: "batch", 2: "length"}
    default = {"dynamic_shapes": (axes,), "custom_translation_table": TRANSLATIONS}
    options = default if dynamo else {"dynamic_axes": {"x": axes}}
    example = (accumulators(2, 7, 4),)
    torch.onnx.export(layer, example, file, dynamo=dynamo, input_names=["x"], **options)
    onnx.checker.check_model(file, full_check=True)
    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    for x in (accumulators(1, 7, 1), accumulators(3, 7, 2001)):
        (y,) = session.run(None, {"x": x.numpy()})
        torch.testing.assert_close(torch.from_numpy(y), layer(x), rtol=0, atol=0)


def test_the_operator_is_registered_properly():
    (operator,) = TRANSLATIONS
    arguments = accumulators(2, 3), torch.tensor([5]), torch.tensor([4]), torch.tensor(1)
    assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


def test_two_copies_work_in_one_process(tmp_path):
    spec = importlib.util.spec_from_file_location("second.copy", inspect.getfile(Requantize))
    second = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(second)
    assert second.TRANSLATIONS.keys().isdisjoint(TRANSLATIONS)
    x = torch.tensor([[-3, 3]], dtype=torch.int32)
    for layer in (Requantize(0.5), second.Requantize(0.5)):
        assert layer(x).tolist() == [[-1, 2]]
        torch.onnx.export(layer, (x,), tmp_path / "model.onnx", dynamo=False)
        assert onnx.load(tmp_path / "model.onnx").graph.node[-1].op_type == "Cast"


def test_the_state_dict_holds_every_parameter():
    source, target, x = Requantize(0.03, zero_point=9), Requantize(1), accumulators(4, 50)
    target.load_state_dict(source.state_dict())
    assert torch.equal(target(x), source(x))


@pytest.mark.parametrize("scale", [0, -1, 2**-33, 2**31, math.nan, math.inf, [], [[0.5]]])
def test_refuses_a_scale_that_it_cannot_hold(scale):
    with pytest.raises(ValueError, match="scale"):
        Requantize(scale)


def test_bad_input_names_its_cause():
    with pytest.raises(ValueError, match="zero_point"):
        Requantize(0.5, zero_point=128)
    with pytest.raises(TypeError, match="int32"):
        Requantize(0.5)(torch.ones(1, 2))
    with pytest.raises(ValueError, match=r"\(batch, 2, \.\.\.\)"):
        Requantize([0.5, 0.25])(accumulators(2, 3))


def test_a_scale_just_below_one_keeps_its_multiplier_within_int32():
    assert Requantize(1 - 2**-40).multiplier.item() == torch.iinfo(torch.int32).max
