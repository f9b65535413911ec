from collections import Counter

from tests.fuzz.algorithms import KINDS, check_case


def test_algorithms_and_rolling_buffers_keep_the_result_among_random_primitives():
    tally = Counter()
    for seed in range(48):
        check_case(seed, tally)
    assert all(tally[name] >= 4 for name in KINDS)
