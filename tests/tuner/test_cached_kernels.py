"""What `compile`, `build` and pickles take from the cache on disk, and when they must not."""

import pickle

import numpy as np
import pytest

import sketchtune
from sketchtune import Database, Schedule, Target, TensorIntrin, api, te
from sketchtune.builder import VERSION
from sketchtune.builder.cpu import toolchain
from sketchtune.database.record import Trial
from sketchtune.runner.options import ColdWeights
from sketchtune.runtime.native import runtime

pytestmark = [pytest.mark.usefixtures("cache_folder"), pytest.mark.filterwarnings("ignore:.*has no working record")]
CPU, ONES = Target("cpu"), np.ones(64, "float32")


def scaled(factor=3, size=64, name="Y"):
    x = te.placeholder((size,), name="X")
    return te.create_prim_func([x, te.compute((size,), lambda i: x[i] * factor, name=name)])


def split(func):
    sch = Schedule(func)
    sch.split(sch.get_loops("Y")[0], [None, 4])
    return sch


@pytest.fixture
def builds(monkeypatch):
    """A function that makes a call, and says whether that has made any machine code."""
    runtime()
    made, object_code = [], toolchain.object_code
    monkeypatch.setattr(toolchain, "object_code", lambda *args: made.append(1) or object_code(*args))

    def builds(function, *args, **options):
        made.clear()
        function(*args, **options)
        return bool(made)

    return builds


def guess(func, target=CPU, database=None, **options):
    return sketchtune.compile(func, target=target, database=database, **options)


def test_a_guess_is_made_once_and_still_warns(builds):
    first = guess(scaled())
    with pytest.warns(UserWarning, match="chosen by estimate"):
        assert not builds(guess, scaled())
    second = guess(scaled())
    assert (second.origin, second.source, second.schedule.trace) == ("estimate", first.source, first.schedule.trace)
    assert (second(ONES) == 3).all()
    with pytest.raises(sketchtune.Error, match="has no working record"):
        guess(scaled(), strict=True)


def test_guesses_that_workers_made_are_kept(monkeypatch):
    funcs = [scaled(factor) for factor in range(2, 7)]
    first = api.best_code(funcs, CPU, None, False, {})
    monkeypatch.setattr("sketchtune.runner.processes.Root.__init__", None)
    assert [built.compiled for built in api.best_code(funcs, CPU, None, False, {})] == [b.compiled for b in first]


def test_kernels_for_ranges_are_joined_in_workers_and_kept(monkeypatch):
    size = te.var("n")
    x = te.placeholder((size,), name="X")
    funcs = [te.create_prim_func([x, te.compute((size,), lambda i, k=k: x[i] * k)]) for k in range(2, 6)]
    funcs = [func.specialize(n=range(1, 9)) for func in funcs]
    first = api.best_code(funcs, CPU, None, False, {}, ColdWeights(0))
    monkeypatch.setattr("sketchtune.runner.processes.Root.__init__", None)
    assert api.best_code(funcs, CPU, None, False, {}, ColdWeights(0)) == first
    for k, (func, built) in enumerate(zip(funcs, first), 2):
        assert all((sketchtune.Kernel(func, built.compiled)(ONES[:n]) == k).all() for n in (1, 5, 8))


def test_a_guess_is_made_again_when_what_it_rests_on_changes(builds):
    calls = [
        lambda: guess(scaled()),
        lambda: guess(scaled(4)),
        lambda: guess(scaled(), Target("cpu", l2_bytes=CPU.l2_bytes // 2)),
        lambda: guess(scaled(), inputs={"X": ONES}),
        lambda: guess(scaled(), inputs={"X": 2 * ONES}),
        lambda: api.best_code([scaled()], CPU, None, False, {}, ColdWeights(1 << 10)),
        lambda: api.best_code([scaled()], CPU, None, False, {}, ColdWeights(1 << 20)),
    ]
    assert all(map(builds, calls)) and not any(map(builds, calls))
    TensorIntrin.register("mine", scaled(size=4), scaled(size=4))
    assert builds(calls[0])


def test_an_equal_program_gets_a_trace_of_its_own_names():
    guess(scaled())
    kernel = pickle.loads(pickle.dumps(guess(scaled(name="Z"))))
    assert kernel.schedule.get_block("Z") and (kernel(ONES) == 3).all()


def test_neighbours_and_then_a_record_take_the_place_of_a_guess(builds):
    with Database(None) as db:
        origins = [guess(scaled(), database=db).origin]
        for func in (scaled(size=128), scaled()):
            db.add(func, CPU, [Trial(split(func).trace, 1e-6, codegen=VERSION)])
            origins.append(guess(scaled(), database=db).origin)
            assert not builds(guess, scaled(), database=db)
    assert origins == ["estimate", "neighbour", "record"]


def test_a_guess_by_a_users_rule_is_never_kept(monkeypatch):
    monkeypatch.setattr("sketchtune.space.registry._named", {})
    x, factors = te.placeholder((64,), name="X"), []
    func = te.create_prim_func([x, te.compute((64,), lambda i: x[i] * 3, attrs={"schedule_rule": "kept"})])
    for factor in (2, 4):

        @sketchtune.register_rule("kept")
        def rule(sch, block, target, factor=factor):
            sch.split(sch.get_loops(block)[0], [None, factor])
            return [sch]

        factors += [i.args["factors"] for i in guess(func).schedule.trace.instructions if i.name == "split"][:1]
    assert factors == [[None, 2], [None, 4]]


def test_a_schedule_and_a_pickle_are_built_once(builds):
    stored = pickle.dumps(sketchtune.build(split(scaled())))
    assert builds(pickle.loads, stored) and not builds(pickle.loads, stored)
    assert not builds(sketchtune.build, split(scaled())) and builds(sketchtune.build, scaled())
    assert (pickle.loads(stored)(ONES) == 3).all()
