import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import sketchtune
from harness.torch_cases import assert_agree
from sketchtune.models.model import Model
from tests.importers.torch.nets import WORDS, Transformer, conv_net

pytestmark = pytest.mark.usefixtures("inference")


def test_a_module_becomes_a_model_with_a_copy_of_its_weights(database):
    net, x = conv_net().eval(), torch.randn(2, 3, 12, 12).contiguous(memory_format=torch.channels_last)
    model, expected = sketchtune.from_torch(net, (x,)), net(x)
    for weight in net.parameters():
        weight.zero_()
    assert type(model) is Model
    assert {name: kind.shape for name, kind in (model.inputs | model.outputs).items()} == {
        "input": (2, 3, 12, 12),
        "output": (2, 5),
    }
    assert_agree(model.compile(database=database)(input=x), [expected])


def test_dynamic_shapes_become_ranges(database):
    net, shapes = Transformer().eval(), {"ids": {0: Dim("batch", max=4), 1: Dim.DYNAMIC}}
    model = sketchtune.from_torch(net, {"ids": torch.randint(WORDS, (2, 9))}, dynamic_shapes=shapes)
    run = model.compile(database=database)
    for shape in (1, 2), (4, 33), (2, 512):
        ids = torch.randint(WORDS, shape)
        assert_agree(run(ids=ids), [net(ids)])
    with pytest.raises(sketchtune.Error, match=r"ids_dim0 in range\(1, 5\)"):
        run(ids=np.zeros((5, 9), np.int64))


def test_a_dynamic_size_may_be_a_range(database):
    net, shapes = nn.PairwiseDistance(), [{0: range(1, 9)}] * 2
    run = sketchtune.from_torch(net, (torch.ones(2, 3), torch.ones(2, 3)), dynamic_shapes=shapes).compile(
        database=database
    )
    for rows in 1, 8:
        x, y = torch.randn(2, rows, 3)
        assert_agree(run(x1=x, x2=y)["output"], net(x, y))
    with pytest.raises(sketchtune.Error, match=r"range\(1, 9\)"):
        run(x1=torch.ones(9, 3), x2=torch.ones(9, 3))


@pytest.mark.parametrize(
    ("size", "message"),
    [(range(1, 9), "at least 2"), (Dim("batch", max=8), "at least 2"), (range(1, 9, 2), "write a step as in")],
)
def test_a_dynamic_size_that_cannot_be_traced_is_refused_with_the_fix(size, message):
    with pytest.raises(sketchtune.Error, match=message):
        sketchtune.from_torch(nn.Linear(3, 2), (torch.ones(1, 3),), dynamic_shapes=[{0: size}])


def test_outputs_are_named_by_their_keys(database):
    class Net(nn.Module):
        def forward(self, x, factor, *, y):
            return {"sum": x * factor + y, "both": (x, torch.ones(2)), "none": None}

    x, y = torch.randn(2, 2)
    model = sketchtune.from_torch(Net(), {"x": x, "factor": 3, "y": y})
    outputs = model.compile(database=database)(x=x, y=y)
    assert list(outputs) == ["sum", "both", "both_1"]
    assert_agree(outputs, [x * 3 + y, x, torch.ones(2)])


class Sorting(nn.Module):
    def forward(self, x):
        return x.sort().values.lgamma()


class Branching(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


@pytest.mark.parametrize(
    ("module", "args", "message"),
    [
        (Sorting(), (torch.ones(3),), r"(?s)aten.sort.default: it has no translation \('sort'\).*aten.lgamma.*compile"),
        (nn.BatchNorm1d(3), (torch.ones(2, 3),), r"updates .* in place.*\.eval\(\)"),
        (Branching(), (torch.ones(3),), "torch.export cannot trace Branching"),
        (nn.Dropout(), (torch.ones(3),), r"(?s)bernoulli.*\.eval\(\)"),
        (nn.ReLU(), (np.ones(3),), "must be tensors"),
        (torch.exp, (torch.ones(3),), "takes a torch.nn.Module"),
        (nn.ReLU(), torch.ones(3), "args must be a tuple"),
    ],
)
def test_what_cannot_be_a_model_is_refused_with_its_cause(module, args, message):
    with pytest.raises(sketchtune.Error, match=message):
        sketchtune.from_torch(module, args)
