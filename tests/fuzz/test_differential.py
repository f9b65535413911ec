from collections import Counter
from random import Random

import pytest

import sketchtune
from tests.dot_products import x86
from tests.fuzz import contractions, formulas, sizes
from tests.fuzz.differential import accepted_share, check_case, check_schedule
from tests.fuzz.programs import Program
from tests.fuzz.schedules import FIRST_WEIGHTS, WEIGHTS

RARE = 325, 565, 1405, 1761  # seeds in which the primitives that seldom apply are accepted


def test_random_schedules_keep_the_result_of_random_programs():
    tally = Counter()
    for seed in range(250):
        check_case(seed, tally)
    for seed in RARE:
        check_case(seed, tally, FIRST_WEIGHTS)
    assert accepted_share(tally) > 0.5
    assert not [name for name in WEIGHTS if not tally[name, True]]


@pytest.mark.parametrize("seed", range(25))
def test_candidates_of_the_default_rules_keep_the_result_of_random_programs(seed):
    rng = Random(seed)
    sketches = sketchtune.design_space(sketchtune.parse(Program(rng).script()))
    for sketch in rng.sample(sketches, min(len(sketches), 3)):
        check_schedule(sketch.sample(seed), seed)


def test_random_schedules_keep_the_result_of_random_programs_at_every_size():
    """The further seeds once failed: no ranged parameter, two empty reductions, private bins, a remainder by 0."""
    tally = Counter()
    for seed in range(24):
        sizes.check_case(seed, tally)
    for seed in [54, 69, 126, 185, 236, 366, 538, 764, 898, 1250, 1720]:
        sizes.check_case(seed, tally, FIRST_WEIGHTS)
    assert tally["a call", True] > 100


@pytest.mark.parametrize("seed", [100058, 110188, 130701, 120620])
def test_cases_with_sizes_that_once_failed_with_all_primitives(seed):
    """A cache in an unbounded loop; twice a sum's lanes added to a row past the end; an index into an empty array."""
    sizes.check_case(seed, Counter())


def test_packing_and_shifting_keep_the_result_of_random_contractions():
    tally = Counter()
    for seed in range(25):
        contractions.check_primitives(seed, tally)
    assert tally["shift_factor"] and tally["split_axis"]


@x86
def test_dot_products_keep_the_result_of_random_contractions():
    tally = Counter()
    for seed in range(15):
        contractions.check_rule(seed, tally)
    assert {name.partition("_")[0] for name in tally} >= {"vpdpbusd", "vpdpwssd"}


def test_formulas_of_mixed_types_give_numpys_own_types_and_bits():
    for seed in range(200):
        formulas.check_case(seed)


def test_sums_in_blocks_keep_the_result_of_random_programs(tiny_blocks):
    for seed in range(1000, 1150):
        check_case(seed, Counter())


@pytest.mark.parametrize("seed", [2337, 3111, 4766, 5660, 12425])
def test_cases_that_once_failed(seed):
    """Loops without a bound under lanes, unrolled or with private bins; an argmax under a guard on its rows."""
    check_case(seed, Counter(), FIRST_WEIGHTS)


@pytest.mark.parametrize("seed", [100382, 100413])
def test_cases_that_once_failed_with_all_primitives(seed):
    """A map of a block's axes that shifts its only term; one that takes the axes of the block around it too."""
    check_case(seed, Counter())
