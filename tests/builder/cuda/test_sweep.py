import numpy as np
import pytest

import sketchtune
from harness.formulas import example
from tests.builder.cuda import fuzz, sweep
from tests.builder.cuda.schedules import on_device
from tests.fuzz.schedules import FIRST_WEIGHTS

WORKLOADS = len(sweep.NAMES)


@pytest.mark.parametrize("position", range(0, WORKLOADS, 2), ids=sweep.NAMES[::2])
def test_a_sampled_candidate_compiles_for_sm_80_and_sm_90_and_matches_numpy(position):
    sweep.check(position % 3 * WORKLOADS + position)


def test_random_programs_with_random_bindings_are_right_or_refused():
    outcomes = [fuzz.check_case(seed, FIRST_WEIGHTS) for seed in (2, 5, 9, 25, 36, 46, 55, 64, 77, 88, 115, 138)]
    assert "refused" not in outcomes[:4] and "right, with barriers" in outcomes


@pytest.mark.gpu
@pytest.mark.parametrize("number", range(10 * WORKLOADS))
def test_a_sampled_candidate_matches_numpy_on_the_device(number):
    target = sketchtune.Target("cuda")
    name, sizes, _, sch = sweep.candidate(number, target)
    inputs, expected = example(name, number, **sizes)
    actual = on_device(sketchtune.build(sch, target), *inputs)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=sweep.TOLERANCE * np.abs(expected).max())
