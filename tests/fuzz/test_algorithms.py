from collections import Counter

from tests.fuzz.algorithms import KINDS, check_case


def test_algorithms_and_rolling_buffers_keep_the_result_among_random_primitives():
    tally = Counter()
    for seed in range(48):
        check_case(seed, tally)
    assert all(tally[name] >= 4 for name in KINDS)


def test_padding_an_axis_that_a_loop_outside_its_scope_binds():
    check_case(100456, Counter())
