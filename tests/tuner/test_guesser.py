"""A model's layer gets one checked build, unless that is wrong or slower than the cost model said."""

import numpy as np
import pytest

from sketchtune import Error, Kernel, Target, api, workloads
from sketchtune.builder import compile_func
from sketchtune.runner.options import ColdWeights
from sketchtune.tuner import guesser
from sketchtune.tuner.guesser import Guesser

CPU, COLD = Target("cpu"), ColdWeights(1 << 20)
PRODUCT, TRANSPOSED = (workloads.einsum(f"ik,{b}->ij", (64, 64), (64, 64)) for b in ("kj", "jk"))


@pytest.fixture
def built(monkeypatch):
    """The programs that were built. Those in its `instead` take the place of the first ones."""

    class Built(list):
        instead = ()

    def build(func, target):
        funcs.append(funcs.instead[len(funcs)] if len(funcs) < len(funcs.instead) else func)
        return compile_func(funcs[-1], target)

    funcs = Built()
    monkeypatch.setattr(guesser, "compile_func", build)
    monkeypatch.setattr(guesser, "BUILDING", 0)
    return funcs


def is_right(func, compiled):
    a, b = (np.random.default_rng(0).integers(-3, 4, param.shape).astype("float32") for param in func.params[:2])
    return (Kernel(func, compiled)(a, b) == a @ b).all()


@pytest.mark.parametrize(("surprise", "builds"), [(1e9, 1), (-1e9, 2)])
def test_a_layer_is_raced_only_if_it_is_slower_than_predicted(surprise, builds, built, monkeypatch):
    monkeypatch.setattr(guesser, "SURPRISE", surprise)
    assert is_right(PRODUCT, Guesser(PRODUCT, CPU, [], None, COLD)().compiled) and len(built) == builds


def test_a_layers_wrong_favourite_gives_way_to_the_next(built):
    built.instead = [TRANSPOSED]
    assert is_right(PRODUCT, Guesser(PRODUCT, CPU, [], None, COLD)().compiled) and len(built) == 2


def test_a_layer_whose_builds_are_all_wrong_is_an_error(built):
    built.instead = [TRANSPOSED] * 99
    with pytest.raises(Error, match="guesses failed, the first with mismatch"):
        Guesser(PRODUCT, CPU, [], None, COLD)()


@pytest.mark.filterwarnings("ignore:.*has no working record")
def test_layers_that_workers_guess_come_back_in_the_order_asked():
    funcs = [workloads.einsum("ik,kj->ij", (rows, 32), (32, 48)) for rows in (8, 64, 3, 32)]
    found = api.best_code(funcs, CPU, None, False, {}, COLD)
    assert all(is_right(func, built.compiled) for func, built in zip(funcs, found, strict=True))
