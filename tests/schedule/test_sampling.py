from math import prod
from random import Random

import pytest

from sketchtune import Schedule, ScheduleError
from sketchtune.schedule.sampling import Decider, Locations, Tiles
from tests.programs import matmul


def test_every_perfect_tiling_is_drawn_and_counted():
    tiles, rng = Tiles(72, 3, 8, perfect=True), Random(0)
    every = {(a, b, c) for a in range(1, 73) for b in range(1, 73) for c in range(1, 9) if a * b * c == 72}
    assert {tuple(tiles.sample(rng)) for _ in range(2000)} == every and tiles.size == len(every)


@pytest.mark.parametrize("perfect", [True, False])
@pytest.mark.parametrize("extent", [1, 97, 512, 360])
def test_mutations_stay_valid(extent, perfect):
    tiles, rng = Tiles(extent, 3, 64, perfect), Random(0)
    factors = tiles.sample(rng)
    for _ in range(200):
        factors = tiles.mutate(factors, rng)
        assert tiles.allows(factors) and factors[-1] <= 64 and extent <= prod(factors) < 2 * extent


def test_a_prime_gets_tiles_that_do_not_divide():
    tiles, rng = Tiles(97, 2, 200, perfect=False), Random(0)
    assert any(min(tiles.sample(rng)) > 4 for _ in range(50))


def test_repair_takes_the_nearest_valid_decision():
    decider = Decider(Random(0), [[4, 16], 5], repair=True)
    assert decider.decide(Tiles(60, 2, 64, perfect=True), None) == [4, 15]
    assert decider.decide(Locations((-2, -1, 1, 3, 4), lambda position: position != 4), None) == 3


def test_partitioned_tiles_reach_just_the_tilings_whose_inner_part_holds_the_factor():
    sch = Schedule(matmul(m=24), seed=0)
    loop = sch.get_loops("C")[0]
    drawn = {tuple(map(sch.get, sch.sample_partitioned_tile(loop, 3, 1, 4))) for _ in range(400)}
    legal = {(24 // (b * c), b, c) for b in range(1, 25) for c in range(1, 25) if b * c in (4, 8, 12, 24)}
    choices = sch.trace.sites[0].choices
    assert drawn == legal and choices.size == len(legal)
    assert {tuple(choices.mutate(list(each), Random(seed))) for seed, each in enumerate(legal)} <= legal
    assert list(map(sch.get, sch.sample_partitioned_tile(loop, 3, 1, 5))) == [24, 1, 1]
    with pytest.raises(ScheduleError, match="multiple of 4"):
        sch.sample_partitioned_tile(loop, 3, 1, 4, decision=[4, 3, 2])


def test_seeding_again_repeats_the_draws():
    sch = Schedule(matmul(m=720))

    def draws(seed):
        sch.seed(seed)
        return [list(map(sch.get, sch.sample_perfect_tile(sch.get_loops("C")[0], 4))) for _ in range(5)]

    assert draws(1) == draws(1) != draws(2)
