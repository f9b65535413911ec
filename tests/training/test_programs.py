"""The generated programs that the cost model is trained on."""

from sketchtune.analysis.runnable import require_runnable
from training.programs import FAMILIES, program


def test_a_round_of_seeds_gives_a_valid_program_of_each_family_and_the_same_ones_again():
    seeds = range(sum(FAMILIES.values()))
    funcs = [program(seed) for seed in seeds]
    assert {func.name for func in funcs} == {family.__name__ for family in FAMILIES}
    assert len(set(funcs)) == len(funcs)
    assert [func.script() for func in funcs[:10]] == [program(seed).script() for seed in seeds[:10]]
    for func in funcs:
        require_runnable(func)
