"""A kernel whose trace holds an algorithm may round in its own way, and no more than that."""

import pytest

from sketchtune.builder import compile_func
from sketchtune.language import te
from sketchtune.runner.bench import Bench
from sketchtune.runner.quick import QuickCheck
from sketchtune.schedule.trace import Instruction, Trace
from sketchtune.target import Target
from sketchtune.verify.reference import Tolerance
from sketchtune.verify.slack import SLACK, slack_of

WINOGRAD = Trace((Instruction("winograd", {}, None),))


def dots(size=2000, term=lambda a, b: a * b, finish=lambda x: x, skip=-1):
    a, b = (te.placeholder((64, size), name=name) for name in "AB")
    k = te.reduce_axis((0, size), name="k")
    total = te.compute((64,), lambda i: te.sum(term(a[i, k], b[i, k]), axis=k, where=k != skip), name="S")
    return te.create_prim_func([a, b, te.compute((64,), lambda i: finish(total[i]), name="C")])


def sevenths(a, b):
    """A product that is inexact on whole numbers, as a transform with fractions is."""
    return (a * (1 / 7)) * (b * 7 + 0.1) - a * (0.1 / 7)


def test_a_trace_has_the_slack_of_its_loosest_algorithm():
    steps = [Instruction(name, {}, None) for name in ("split", "reassociate", "winograd", "winograd")]
    assert [slack_of(Trace(tuple(steps[:count]))) for count in (0, 1, 2, 4)] == [1, 1, 2, SLACK["winograd"]]


def test_only_an_algorithm_may_be_inexact_on_whole_numbers():
    check, code = QuickCheck(dots(), Target("cpu")), compile_func(dots(term=sevenths))
    assert check.mistake(code, WINOGRAD) is None
    assert check.mistake(code).startswith("mismatch")


@pytest.mark.parametrize("finish", [lambda x: te.tanh(x / 64), lambda x: te.if_then_else(x > 0, 1.0, 0.0)])
def test_what_follows_an_algorithm_does_not_count_on_exact_sums(finish):
    check, code = QuickCheck(dots(finish=finish), Target("cpu")), compile_func(dots(term=sevenths, finish=finish))
    assert check.mistake(code, WINOGRAD) is None
    assert check.mistake(compile_func(dots(term=sevenths, finish=finish, skip=7)), WINOGRAD).startswith("mismatch")


def test_one_dropped_term_of_a_long_sum_is_caught_in_an_algorithm_too():
    check = QuickCheck(dots(50_000), Target("cpu"))
    assert check.mistake(compile_func(dots(50_000, skip=7)), WINOGRAD).startswith("mismatch")


def test_an_algorithm_is_checked_on_reals():
    check = QuickCheck(dots(), Target("cpu"))
    halves = compile_func(dots(term=lambda a, b: a.astype("bfloat16").astype("float32") * b))
    assert check.mistake(halves, WINOGRAD).startswith("mismatch")
    assert check.mistake(compile_func(dots()), WINOGRAD) is None


@pytest.mark.parametrize("tolerance", [Tolerance(1e-2, 1e-6), Tolerance(rtol=1e-2)])
def test_the_users_tolerance_gets_no_slack(tolerance):
    (bench := Bench(dots(), Target("cpu"), tolerance=tolerance)).prepare()
    bench.allow(SLACK["winograd"])
    errors = [bench.trial(compile_func(dots(finish=lambda x, by=by: x * by)), None, None).error for by in (1.005, 1.02)]
    assert errors[0] is None
    assert errors[1].startswith("mismatch")
