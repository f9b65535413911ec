import numpy as np
import pytest

import sketchtune
from tests.builder.cuda import tensor_sweep
from tests.builder.cuda.schedules import on_device

CASES = len(tensor_sweep.CASES)


def test_sampled_candidates_hold_their_instructions_and_match_numpy():
    found = {feature for number in (1, 3, 7, 12, 16, 24, 31) for feature in tensor_sweep.check(number)[1]}
    assert found == set(tensor_sweep.FEATURES)


@pytest.mark.gpu
@pytest.mark.parametrize("number", range(10 * CASES))
def test_a_sampled_candidate_matches_numpy_on_the_device(number):
    sch, target, what, inputs, expected = tensor_sweep.candidate(number, [sketchtune.Target("cuda", cores=2)])
    np.testing.assert_array_equal(on_device(sketchtune.build(sch, target), *inputs), expected, what)
