import ctypes
import gc
import logging
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.dlpack import to_dlpack

from harness.torch_cases import assert_agree
from sketchtune.importers.torch import storages, weights
from sketchtune.importers.torch.compiled_graph import REST

pytestmark = pytest.mark.usefixtures("inference")
X = torch.linspace(-1, 1, 2 * 3 * 6 * 6).view(2, 3, 6, 6)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.gain = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Parameter(torch.rand(()))
        self.eval()

    def forward(self, x):
        return self.norm(self.conv(x)) * self.gain


def step(net):
    for weight in net.parameters():
        weight.grad = torch.ones_like(weight)
    torch.optim.AdamW(net.parameters(), lr=0.1, fused=True).step()


CHANGES = {
    "an optimiser's step": step,
    "load_state_dict": lambda net: net.load_state_dict(Net().state_dict()),
    "load_state_dict that assigns": lambda net: net.load_state_dict(Net().state_dict(), assign=True),
    "a new parameter": lambda net: setattr(net.conv, "weight", nn.Parameter(torch.randn(4, 3, 3, 3))),
    "a write through .data": lambda net: net.conv.weight.data[1, 2].add_(1),
    "a new .data": lambda net: setattr(net.conv.weight, "data", torch.randn(4, 3, 3, 3)),
    "a write through NumPy": lambda net: net.conv.weight.detach().numpy().__imul__(2),
    "a write through DLPack": lambda net: np.from_dlpack(net.conv.weight.detach()).__imul__(2),
    "a buffer": lambda net: net.norm.running_mean.add_(1),
    "a single number": lambda net: net.gain.data.add_(1),
}


def packs(plan):
    """Whether a plan holds all its weights, so that its part takes only the image."""
    return len(plan.parts[0].model.inputs) == 1


@pytest.mark.parametrize("change", CHANGES)
def test_a_weight_that_changes_is_never_served_stale(compile, plans, change):
    run = compile(net := Net())
    before = run(X)
    CHANGES[change](net)
    assert not torch.allclose(before, net(X))
    assert_agree(run(X), net(X))
    assert list(map(packs, plans)) == [True, True]


def test_weights_are_packed_once_however_often_they_are_read(compile, plans):
    run = compile(net := Net())
    for _ in range(3):
        assert_agree(run(X), net(X))
        net.state_dict()["conv.weight"].sum()
    assert len(plans) == 1


def test_a_change_is_seen_by_every_graph_that_holds_the_weight(compile):
    run = compile(net := Net(), dynamic=False)
    for _ in range(2):
        assert_agree([run(X), run(X[:1])], [net(X), net(X[:1])])
        net.conv.weight.data.mul_(2)


def test_instances_that_share_a_graph_keep_their_own_weights(compile, plans):
    run, nets = compile(lambda net, x: net(x)), [Net(), Net()]
    for net in nets * 2:
        assert_agree(run(net, X), net(X))
    assert len(plans) == 2


def test_a_weight_that_keeps_changing_is_read_in_place_until_it_rests(compile, plans):
    run = compile(net := Net())
    for _ in range(8):
        assert_agree(run(X), net(X))
        net.conv.weight.data.mul_(1.1)
    assert list(map(packs, plans)) == [True, True, False]
    for _ in range(2 * REST):
        assert_agree(run(X), net(X))
    assert list(map(packs, plans)) == [True, True, False, True]


@pytest.mark.parametrize("owner", ["numpy", "torch"])
def test_a_weight_that_numpy_can_write_is_read_in_place(compile, owner):
    net = Net()
    array = net.conv.weight.detach().numpy()
    if owner == "numpy":
        net.conv.weight = nn.Parameter(torch.from_numpy(array := array.copy()))
    run = compile(net)
    for _ in range(3):
        assert_agree(run(X), net(X))
        array *= 2


def mapped_by_numpy(net, path):
    np.save(path, net.conv.weight.detach().clone().numpy())
    net.conv.weight = nn.Parameter(torch.from_numpy(array := np.load(path, mmap_mode="c")))
    return array


EXPORTS = {
    "NumPy": lambda net, path: net.conv.weight.detach().numpy(),
    "DLPack, of an alias": lambda net, path: np.from_dlpack(net.conv.weight.detach()),
    "DLPack, of a view": lambda net, path: np.from_dlpack(net.conv.weight.data[:2]),
    "DLPack, of the weight itself": lambda net, path: torch.from_dlpack(to_dlpack(net.conv.weight)),
    "a copy-on-write memmap": mapped_by_numpy,
}


@pytest.mark.parametrize(("is_early", "trains"), [(False, False), (True, False), (True, True)])
@pytest.mark.parametrize("export", EXPORTS)
def test_a_write_through_an_export_that_was_kept_is_seen(compile, tmp_path, export, is_early, trains):
    run = compile(net := Net().requires_grad_(not trains))
    net.gain.requires_grad_()
    with torch.set_grad_enabled(trains):
        if not is_early:
            run(X)
        array, _aliases = EXPORTS[export](net, tmp_path / "weight.npy"), net.state_dict()
        for _ in range(2):
            assert_agree(run(X), net(X))
            array[0, 2, 0, 2] += 1  # lies in no sample


def test_a_weight_is_packed_again_once_its_export_has_gone(compile, plans):
    run, array = compile(net := Net()), np.from_dlpack(net.conv.weight.detach())
    run(X)
    del array
    for _ in range(2 * REST):
        run(X)
    assert list(map(packs, plans)) == [False, True]


def old_loss(net):
    with torch.enable_grad():
        (loss := net(X).sum()).backward()
    return loss


@pytest.mark.parametrize("keep", [Net.state_dict, lambda net: net.conv.weight[1:], old_loss])
def test_a_weight_that_only_pytorch_refers_to_is_packed(compile, plans, keep):
    run, _kept = compile(net := Net()), keep(net)
    with torch.inference_mode():
        assert_agree(run(X), net(X))
    assert list(map(packs, plans)) == [True]


def test_a_frozen_weight_is_packed_in_training(compile, plans):
    run = compile(net := Net().requires_grad_(False))
    with torch.enable_grad():
        assert_agree(run(X.clone().requires_grad_()), net(X))
    assert list(map(packs, plans)) == [True]


def test_a_weight_that_is_overwritten_at_an_address_that_was_kept_is_seen(compile):
    run, address = compile(net := Net()), net.conv.weight.data_ptr()
    for _ in range(3):
        assert_agree(run(X), net(X))
        other = torch.randn_like(net.conv.weight)
        ctypes.memmove(address, other.data_ptr(), other.nbytes)


RESIZES = {
    "the tensor": lambda x: x.resize_(4096).resize_(4),
    "its storage": lambda x: x.untyped_storage().resize_(4096),
    "its storage, to nothing and back": lambda x: x.untyped_storage().resize_(0).resize_(16),
    "as an output": lambda x: torch.ones(4096, out=x.resize_(0)).resize_(4),
}


@pytest.mark.parametrize("resize", RESIZES)
def test_a_packed_weight_can_be_resized(compile, plans, resize):
    run = compile(net := Net())
    for value in range(5):
        assert_agree(run(X), net(X))
        RESIZES[resize](net.norm.running_mean)
        net.norm.running_mean.fill_(value)
    assert list(map(packs, plans)) == [True, True, False]


def test_a_lazy_copy_of_a_weight_keeps_its_values(compile):
    run, copy = compile(net := Net()), net.gain.data._lazy_clone()
    value = float(copy)
    for _ in range(2):
        assert_agree(run(X), net(X))
        net.gain.data.add_(1)
    assert float(copy) == value


def test_nothing_is_packed_if_storages_are_laid_out_otherwise(compile, plans, monkeypatch):
    monkeypatch.setattr(storages.Fields, "from_address", lambda _: storages.Fields())
    monkeypatch.setattr(storages, "usual_fields", storages.usual_fields.__wrapped__)
    monkeypatch.setattr(weights, "usual_fields", storages.usual_fields)
    assert_agree(found := compile(net := Net())(X), net(X))
    assert found.untyped_storage().resizable()
    assert list(map(packs, plans)) == [False]


@pytest.mark.parametrize("mmap", [False, True])
def test_weights_that_a_checkpoint_shares_are_packed_and_watched(compile, plans, tmp_path, mmap):
    torch.save(Net().state_dict(), tmp_path / "net.pt")
    (net := Net()).load_state_dict(state := torch.load(tmp_path / "net.pt", mmap=mmap), assign=True)
    run = compile(net)
    for _ in range(2):
        assert_agree(run(X), net(X))
        state["conv.weight"].mul_(2)
    assert list(map(packs, plans)) == [True, True]


def test_packed_weights_are_freed_with_their_module(compile, plans, monkeypatch):
    monkeypatch.setattr(logging.getLogger("sketchtune"), "propagate", False)  # pytest would keep the logged plan
    run, net = compile(lambda net, x: net(x)), Net()
    run(net, X)
    packed, original = weakref.ref(plans.pop().parts[0].model), weakref.ref(net.conv.weight.untyped_storage())
    del net
    gc.collect()
    gc.collect()
    assert (packed(), original()) == (None, None)


def test_modules_that_are_made_in_inference_mode_are_watched_too(compile):
    with torch.inference_mode():
        run = compile(net := Net())
        for _ in range(2):
            assert_agree(run(X), net(X))
            net.conv.bias.add_(1)
