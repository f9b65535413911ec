from random import Random

from sketchtune import design_space
from sketchtune.tuner.candidate import Recipe
from sketchtune.tuner.effects import Effects
from sketchtune.tuner.makers import Maker
from tests.programs import matmul
from tests.tuner.test_search import TARGET


def test_two_decisions_that_each_did_well_are_expected_to_do_best_together():
    (sketch,) = design_space(matmul(240, 240, 240), TARGET)
    recipes = [Recipe(sketch, {"sum0/unroll": n, "sum0/order": order}) for n in (4, 2) for order in ("rows", "columns")]
    *measured, both = Maker().make(recipes, Random(0))
    for candidate, latency in zip(measured, (1.5, 1.2, 1.2)):
        candidate.latency = latency
    effects = Effects(measured)
    neither, *one = map(effects.predict, measured)
    assert effects.predict(both) < min(one) <= max(one) < neither
