"""Tuning a range: its variants, their records, and the check at its edges."""

import io
import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import sketchtune
from sketchtune import Database, Error, Schedule, te, workloads
from sketchtune.builder import VERSION
from sketchtune.database import Trial
from sketchtune.runner.bench import Bench
from sketchtune.schedule.variants import joined, up_to, variant_ends, variants_of
from sketchtune.verify.sizes import timed_sizes
from tests.programs import two_stages

GMM = workloads.get("GMM", m=range(1, 41), n=16, k=8)
N = te.var("n")


def assert_multiplies(kernel):
    rng = np.random.default_rng(0)
    for m in range(1, 41):
        a, b = (rng.integers(-4, 5, shape).astype("float32") for shape in ((1, m, 8), (1, 8, 16)))
        assert_array_equal(kernel(a, b), a @ b)


def ends_of(kernel):
    return [variant.ends for variant in variants_of(kernel.schedule.func)]


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    path = tmp_path_factory.mktemp("ranges") / "tuning.db"
    funcs = [GMM, two_stages(N).specialize(n=range(2, 5))]
    inputs = [{"X": np.ones((1, 7, 8), "float32")}, None]
    return path, *sketchtune.tune_many(funcs, inputs=inputs, trials=24, database=path, progress=False, seed=0)


def test_a_range_is_tuned_as_one_kernel_with_variants(tuned):
    _, product, other = tuned
    assert ends_of(product.kernel) == [*variant_ends(GMM), (40,)] and variant_ends(GMM)
    assert_multiplies(product.kernel)
    assert_array_equal(other.kernel(np.ones(3, "float32")), [3, 3, 3])


def test_the_variants_come_back_from_a_database_a_dump_and_a_pickle(tuned):
    path, product, _ = tuned
    with Database(path) as db, Database(None) as copy:
        db.dump(text := io.StringIO())
        copy.load(io.StringIO(text.getvalue()))
        kernel = sketchtune.compile(GMM, database=copy, strict=True)
    again = pickle.loads(pickle.dumps(kernel))
    assert kernel.origin == "record" and kernel.source == again.source == product.kernel.source
    assert_multiplies(again)


def test_a_result_can_be_pickled_as_a_process_pool_would(tuned):
    _, product, _ = tuned
    again = pickle.loads(pickle.dumps(product))
    assert (again.latency, again.record.id) == (product.latency, product.record.id)
    assert again.schedule.func == product.schedule.func and again.record.schedule.func == product.record.schedule.func
    assert_multiplies(again.kernel)


def test_a_guess_for_a_variant_does_not_deny_the_record_of_the_whole_range():
    func = two_stages(N).specialize(n=range(1, 9))
    with Database(None) as db:
        db.add(func, "cpu", [Trial(sketchtune.Trace(), 1.0, codegen=VERSION)])
        with pytest.warns(UserWarning, match="^[^.]*no working record for some of the smaller sizes of main, so"):
            sketchtune.compile(func, database=db)


def test_another_range_is_another_workload(tuned):
    with pytest.raises(Error, match="no working record"):
        sketchtune.compile(workloads.get("GMM", m=range(1, 42), n=16, k=8), database=tuned[0], strict=True)


def test_a_call_takes_the_first_variant_that_holds_its_size():
    """The variant here is told from the whole by rounding, which no tuned one may do."""
    func = two_stages(N).specialize(n=range(1, 65))
    small = Schedule(up_to(func, (8,)))
    small.unsafe_set_dtype("B", 0, "int32")
    joined(func, Schedule(func).trace, [((8,), small.trace)]).apply_to_schedule(sch := Schedule(func))
    kernel = sketchtune.build(sch)
    assert [kernel(np.full(n, 0.25, "float32"))[0] for n in (1, 8, 9, 64)] == [1, 1, 1.5, 1.5]


def test_a_kernel_that_is_wrong_at_one_edge_only_fails_its_check():
    func, sizes = two_stages(N).specialize(n=range(41)), []

    def measure(wrong):
        def run(kernel, arrays):
            sizes.append(len(arrays[0]))
            kernel(*arrays)
            arrays[1][:] += sizes[-1] == wrong
            return 1e-6

        return sketchtune.measure(func, database=None, runner=run)

    assert measure(None).latency == 1e-6
    switch = variant_ends(func)[-1][0] + 1
    assert {0, 1, switch, 40} <= set(sizes)
    assert measure(switch).error.startswith("mismatch")


def test_a_short_range_is_timed_at_a_few_sizes_and_a_long_one_or_the_users_inputs_at_one():
    short, long = (workloads.get("GMM", m=range(1, end), n=16, k=8) for end in (9, 513))
    assert sorted(timed_sizes(short, {})) == [(2,), (3,), (6,), (8,)]
    assert timed_sizes(short, {0: np.ones((1, 7, 8))}) == [(7,)]
    assert timed_sizes(long, {}) == [(181,)]


def test_a_limit_that_suits_the_timed_size_does_not_cut_off_the_check_at_the_upper_end():
    sizes = range(1, 1025)
    bench = Bench(workloads.get("GMM", m=sizes, n=sizes, k=64), sketchtune.Target("cpu"))
    bench.prepare(effort=0.02)
    limits = {check.sizes: bench.limit_for(check, 1.0) for check in bench.checks}
    assert limits[1, 1] == limits[363, 363] == 1 and 7 < limits[1024, 1024] < 9


def shifted_read(shift, **ranges):
    table, x = te.placeholder((te.var("m"),), name="T"), te.placeholder((N,), name="X")
    return te.create_prim_func([table, x, te.compute((N,), lambda i: table[i + shift] + x[i])]).specialize(**ranges)


@pytest.mark.filterwarnings("ignore:.*no working record")
@pytest.mark.parametrize("ranges", [{"n": range(1, 65), "m": range(1, 65)}, {"n": range(1, 200), "m": 20}])
def test_a_program_that_is_in_bounds_only_at_some_sizes_is_checked_at_those(ranges):
    func, table = shifted_read(9, **ranges), np.arange(20, dtype="float32")
    tuned = sketchtune.tune(func, trials=6, database=None, progress=False).kernel
    for kernel in sketchtune.compile(func, database=None), tuned:
        for n in 1, 4, 11:
            assert_array_equal(kernel(table, np.ones(n, "float32")), table[9 : 9 + n] + 1)
        with pytest.raises(Error, match=r"n=12.*out of bounds"):
            kernel(table, np.ones(12, "float32"))


def test_a_program_that_is_out_of_bounds_at_every_size_is_refused():
    with pytest.raises(Error, match="out of bounds"):
        sketchtune.compile(shifted_read(9, n=range(1, 9), m=range(1, 9)), database=None)


@pytest.mark.filterwarnings("ignore:.*no working record")
def test_a_kernel_that_is_out_of_bounds_at_an_end_of_its_range_is_not_exported(tmp_path):
    kernel = sketchtune.compile(shifted_read(0, n=range(1, 22), m=20), database=None)
    with pytest.raises(Error, match=r"cannot export.*n=21.*out of bounds"):
        kernel.export(tmp_path / "read.o")
    assert not list(tmp_path.iterdir())
