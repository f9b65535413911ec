"""Wrong kernels are real ones here: the code of a slightly different program is passed off as the function's."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

from sketchtune import workloads
from sketchtune.builder import compile_func
from sketchtune.errors import Error
from sketchtune.language import te
from sketchtune.language.func import parse
from sketchtune.runner.bench import Bench
from sketchtune.runner.cpu import CpuKernel
from sketchtune.runner.quick import QuickCheck
from sketchtune.schedule.schedule import Schedule
from sketchtune.target import Target
from sketchtune.verify.inputs import checked_inputs
from sketchtune.verify.reference import Tolerance


def judge(func, inputs=None, **tolerance):
    """A function from a program to the error that its code gets as a candidate of `func`."""
    jobs = Bench(func, Target("cpu"), checked_inputs(func, inputs), Tolerance(**tolerance))
    jobs.prepare()
    return lambda candidate: jobs.trial(compile_func(candidate), None, None).error


def program(body, **buffers):
    params = ", ".join(f"{name}: T.Buffer({spec})" for name, spec in buffers.items())
    return parse(f"def main({params}):\n" + "".join(f"    {line}\n" for line in body.splitlines()))


def reduction(size, term, finish=lambda x: x, reducer=te.sum, skip=None, rows=3, dtype="float32"):
    a, b = (te.placeholder((rows, size), dtype, name=name) for name in "AB")
    k = te.reduce_axis((0, size), name="k")
    where = {} if skip is None else {"where": k != skip}
    total = te.compute((rows,), lambda i: reducer(term(a[i, k], b[i, k]), axis=k, **where), name="S")
    return te.create_prim_func([a, b, te.compute((rows,), lambda i: finish(total[i]), name="C")])


@pytest.mark.parametrize(
    ("size", "term", "finish"),
    [
        (10**6, lambda a, b: a * b, lambda x: x),
        (10**5, lambda a, b: a * a + b * b, te.sqrt),
        (10**5, lambda a, b: a + b * 4, lambda x: x / 7),
        (1000, lambda a, b: te.exp(a + b), te.log),
    ],
    ids=["dot", "norm", "mean", "logsumexp"],
)
def test_one_dropped_term_of_a_long_sum_is_caught(size, term, finish):
    error = judge(reduction(size, term, finish))
    assert error(reduction(size, term, finish)) is None
    assert error(reduction(size, term, finish, skip=size - 3)).startswith("mismatch: C[")


def test_a_dropped_element_of_a_maximum_is_caught():
    options = {"size": 64, "term": lambda a, b: a * b, "reducer": te.max, "rows": 1000}
    error = judge(reduction(**options))
    assert error(reduction(**options)) is None
    assert error(reduction(**options, skip=63)).startswith("mismatch:")


DOUBLE = "for i in range({}):\n  B[i] = A[i] * 2"


@pytest.mark.parametrize("dtype", ["float32", "float16", "int32"])
def test_an_unwritten_element_is_caught_even_after_a_right_kernel(dtype):
    buffers = dict.fromkeys("AB", f"(100,), '{dtype}'")
    error = judge(program(DOUBLE.format(100), **buffers))
    assert error(program(DOUBLE.format(100), **buffers)) is None
    assert error(program(DOUBLE.format(99), **buffers)).startswith("mismatch: B[99] was not written")


def test_elements_that_the_program_leaves_alone_must_stay():
    error = judge(program(DOUBLE.format(10), A="(100,)", B="(100,)"))
    assert error(program(DOUBLE.format(10), A="(100,)", B="(100,)")) is None
    assert "must not be written" in error(program(DOUBLE.format(11), A="(100,)", B="(100,)"))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (DOUBLE.format(101), "written past the end of B"),
        (DOUBLE.format(100) + "\nA[7] = 0", "the input A was changed"),
        ("for i in range(100):\n  B[i] = A[i] * 2 + A[i + 1] * 0", "B[99] "),
        ("for i in range(100):\n  B[i] = T.cast(T.cast(A[i], 'float16'), 'float32') * 2", "should be"),
    ],
    ids=["writes past the end", "changes an input", "reads past the end", "loses precision"],
)
def test_a_kernel_that_misbehaves_is_caught(body, message):
    error = judge(program(DOUBLE.format(100), A="(100,)", B="(100,)"))
    assert message in error(program(body, A="(101,)", B="(101,)"))


def test_a_read_of_unwritten_workspace_is_caught():
    """A user's program that does so is refused, so this one poses as a faulty schedule of a right one."""
    body = "S = T.alloc_buffer((99999,))\nfor i in range({}):\n  S[i] = A[i]\n"
    body += "for i in range(99999):\n  B[i] = S[99998 - i]"
    buffers = dict.fromkeys("AB", "(99999,)")
    error = judge(program(body.format(99999), **buffers))
    assert error(program(body.format(99999), **buffers)) is None
    faulty = replace(program(body.format(99998), **buffers), scheduled_from=program(body.format(99999), **buffers))
    assert error(faulty).startswith("mismatch: B[0]")


def test_a_buffer_updated_in_place_is_restored_for_every_call():
    func = program("for i in range(64):\n  A[i] = A[i] * 3 + B[i]", A="(64,)", B="(64,)")
    error = judge(func)
    assert (error(func), error(func)) == (None, None)
    assert error(program("for i in range(63):\n  A[i] = A[i] * 3 + B[i]", A="(64,)", B="(64,)"))


def test_beyond_the_sample_kernels_are_compared_and_the_reference_decides(monkeypatch):
    monkeypatch.setattr("sketchtune.verify.reference.WHOLE_ELEMENTS", 0)
    monkeypatch.setattr("sketchtune.verify.reference.SAMPLE_SIZES", (32, 32))
    body, buffers = "for i in range(9999):\n  if i != {}:\n    B[i] = T.exp(A[i])\n", dict.fromkeys("AB", "(9999,)")
    right, gap = program(body.format(-1), **buffers), program(body.format(1234), **buffers)
    wrong = program(body.format(1234) + "B[1234] = 0", **buffers)

    error = judge(right)
    assert "B[1234] was not written" in error(gap)
    assert error(right) is None
    assert "B[1234] is 0.0" in error(wrong)

    error = judge(right)
    assert error(wrong) is None
    assert error(right) is None
    assert "B[1234] is 0.0" in error(wrong)


def reordered(func):
    """The same program, with the sum in another order."""
    schedule = Schedule(func)
    schedule.rfactor(schedule.split(schedule.get_loops("S")[1], [None, 16])[1], 1)
    return schedule.func


@pytest.mark.parametrize(
    ("size", "term", "finish", "options"),
    [
        (2**20, lambda a, b: te.exp(a) + b * b, lambda x: x, {}),
        (2**16, lambda a, b: a * 0 + b * 0 + 0.1, lambda x: x, {}),
        (4096, lambda a, b: a * b, te.exp, {}),
        (4096, lambda a, b: a * b, lambda x: 1 / x, {"rows": 500}),
        (512, lambda a, b: a * b, lambda x: te.floor(x * 100), {"rows": 4000}),
        (512, lambda a, b: a * b, lambda x: (x * 100).astype("int32"), {"rows": 4000}),
        (512, lambda a, b: te.log(a) / te.sqrt(b), lambda x: x, {}),
        (1024, lambda a, b: a * b, te.tanh, {"dtype": "float16"}),
        (1024, lambda a, b: a / b, te.sigmoid, {"dtype": "float64"}),
        (1024, lambda a, b: a * b, lambda x: x // 3, {"dtype": "int8"}),
    ],
    ids=["like signs", "constant", "overflow", "pole", "steps", "quantised", "domain", "half", "double", "wrapping"],
)
def test_right_kernels_raise_no_alarm(size, term, finish, options):
    func = reduction(size, term, finish, **options)
    error = judge(func)
    assert (error(func), error(reordered(func))) == (None, None)


def test_the_check_stays_sharp_after_a_chain_of_sums():
    def layers(last):
        x = first = te.placeholder((8, 256), name="X")
        w = te.placeholder((256, 256), name="W")
        for size in (256, 256, 256, 256, last):
            k = te.reduce_axis((0, size), name="k")
            x = te.compute((8, 256), lambda i, j: te.sum(x[i, k] * w[k, j], axis=k), name="Y")  # noqa: B023
        return te.create_prim_func([first, w, x])

    error = judge(layers(256))
    assert error(layers(256)) is None
    assert error(layers(255))


@pytest.mark.parametrize("name", ["NRM", "SFM", "T2D", "C2D_WIN_NHWC"])
def test_built_in_workloads_pass_as_they_are(name):
    assert judge(workloads.get(name))(workloads.get(name)) is None


@pytest.mark.parametrize("index", ["I[i]", "I[i] * 2 + 1", "I[i] - 3", "4 - I[i]", "I[i] + i % 3", "I[I[i]]"])
def test_integers_that_serve_as_indices_stay_in_range(index):
    buffers = {"A": "(5,)", "I": "(64,), 'int32'", "B": "(64,)"}
    func = program(f"for i in range(64):\n  B[i] = A[{index}]", **buffers)
    error = judge(func)
    assert error(func) is None
    assert error(program("for i in range(64):\n  B[i] = A[1]", **buffers))


def test_scalars_and_empty_arrays_are_checked():
    text = "def f(A: T.Buffer((4,)), s: T.float32, E: T.Buffer((0,)), B: T.Buffer(())):\n  B[()] = A[1] * s"
    assert judge(parse(text), {"s": 2.5})(parse(text)) is None
    assert judge(parse(text))(parse(text.replace("* s", "+ s"))).startswith("mismatch: B[]")


@pytest.mark.parametrize("difference", ["A[i] * A[i] - M[i] * 4", "M[i] - A[i] * 4", "A[i] - 5"])
def test_inputs_are_found_for_the_root_of_a_difference(difference):
    text, buffers = f"for i in range(64):\n  B[i] = T.sqrt({difference})", dict.fromkeys("AMB", "(64,)")
    error = judge(program(text, **buffers))
    assert error(program(text, **buffers)) is None
    assert error(program(text + " * 1.001", **buffers))


def test_a_reference_that_is_mostly_nan_asks_for_inputs():
    func = program("for i in range(64):\n  B[i] = T.log(T.sin(A[i]) - 0.999)", A="(64,)", B="(64,)")
    with pytest.raises(Error, match=r"% of an output is NaN.*inputs=\{'A'"):
        judge(func)
    assert judge(func, {"A": np.linspace(1.55, 1.59, 64, dtype=np.float32)})(func) is None


def test_the_users_tolerance_replaces_the_derived_one():
    func = program("for i in range(64):\n  B[i] = A[i] / 3", A="(64,)", B="(64,)")
    rough = program("for i in range(64):\n  B[i] = A[i] * 0.333", A="(64,)", B="(64,)")
    assert judge(func)(rough)
    assert judge(func, rtol=1e-2)(rough) is None
    assert judge(func, rtol=1e-4, atol=1e-6)(rough)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"Z": 1}, "'Z', which is no input.*are: A"),
        ({"B": np.ones(4, np.float32)}, "'B', which is no input"),
        ({"A": np.ones(5, np.float32)}, r"'A'.*\(4,\).*\(5,\)"),
        ({"A": np.ones(4)}, "'A'.*float32.*float64"),
        ([np.ones(4, np.float32)], "by parameter name"),
    ],
)
def test_inputs_are_validated_by_name(inputs, message):
    with pytest.raises(Error, match=message):
        checked_inputs(program(DOUBLE.format(4), A="(4,)", B="(4,)"), inputs)


@pytest.mark.parametrize(("name", "is_whole"), [("C2D", True), ("GMM", False)])
def test_only_a_long_reference_is_sampled(name, is_whole):
    func = workloads.get(name, **({} if is_whole else {"m": 1024, "n": 1024, "k": 16384}))
    jobs = Bench(func, Target("cpu"))
    jobs.prepare()
    (expected,) = jobs.checks[0].reference.expected.values()
    assert (expected.positions is None) == is_whole
    assert is_whole or {0, 1023, 1023 * 1024, 1024 * 1024 - 1} <= set(expected.positions)


def test_a_recurrence_is_judged_by_its_length_not_by_how_many_run_side_by_side():
    body = "for i in range(5000):\n  B[i, 0] = A[i, 0]\n  for j in range(1, 50):\n"
    body += "    B[i, j] = B[i, j - 1] * {} + A[i, j]"
    right, wrong = (program(body.format(decay), A="(5000, 50)", B="(5000, 50)") for decay in (0.9, 0.9001))
    error = judge(right)
    assert error(right) is None
    assert error(wrong)


def test_the_reference_of_a_long_attention_holds_no_score_matrix():
    jobs = Bench(workloads.get("ATT", heads=2, seq=8192, dim=16), Target("cpu"))
    tracemalloc.start()
    try:
        jobs.prepare()
        assert tracemalloc.get_traced_memory()[1] < 8192 * 8192 * 4
    finally:
        tracemalloc.stop()
    (query, key, value, _), (expected,) = jobs.checks[0].arrays, jobs.checks[0].reference.expected.values()
    for at in range(0, expected.positions.size, 17):
        _, head, row, column = np.unravel_index(expected.positions[at], query.shape)
        weights = np.exp(key[0, head, : row + 1].astype(float) @ query[0, head, row] / 4)
        wanted = weights @ value[0, head, : row + 1, column] / weights.sum()
        assert expected.values[at] == pytest.approx(wanted, rel=1e-5)
        assert expected.tolerances[at] < (abs(wanted) + 0.1) / 100


def test_a_quick_check_is_not_spoilt_by_a_wrong_kernel():
    buffers = dict.fromkeys("AB", "(100,)")
    right, wrong = program(DOUBLE.format(100), **buffers), program(DOUBLE.format(100) + "\nA[7] = 0", **buffers)
    check = QuickCheck(right, Target("cpu"))
    assert check.trial(compile_func(wrong)).error == "mismatch: the input A was changed"
    assert check.trial(compile_func(right)).latency > 0


class Scripted:
    """A right kernel whose calls are said to take so long."""

    def __init__(self, kernel, seconds):
        self.poison, self.mistake = kernel.poison, kernel.mistake
        self._kernel, self._seconds, self.samples = kernel, seconds, 0

    def seconds(self, arrays, calls):
        self._kernel.seconds(arrays, 1)
        self.samples += 1
        return self._seconds


@pytest.mark.parametrize(
    ("seconds", "best", "samples"),
    [(0.004, 0.001, 3), (0.03, 0.001, 1), (0.07, 0.06, 1), (2e-5, 1e-5, 3), (1.3e-5, 1e-5, 5), (0.06, 0.06, 2)],
)
def test_timing_stops_as_soon_as_a_candidate_cannot_win(monkeypatch, seconds, best, samples):
    monkeypatch.setattr("sketchtune.runner.bench.TRIAL_SECONDS", 0 if seconds == best else 60)
    func = program(DOUBLE.format(4), A="(4,)", B="(4,)")
    (jobs := Bench(func, Target("cpu"))).prepare()
    kernel = Scripted(jobs.device.load(func, code := compile_func(func)), seconds)
    monkeypatch.setattr(jobs.device, "load", lambda *_: kernel)
    assert jobs.trial(code, None, best).latency == seconds and kernel.samples == samples


def test_weights_are_packed_for_each_checked_call_and_for_no_timed_one(monkeypatch):
    func = reduction(64, lambda a, b: a * b, te.tanh).with_attr("layout_free_buffers", [1])
    (schedule := Schedule(func)).cache_read("S", 1, "global")
    code = compile_func(schedule.func)
    (jobs := Bench(func, Target("cpu"))).prepare()
    packs, run = [], CpuKernel.run
    monkeypatch.setattr(CpuKernel, "run", lambda *args, prepare: packs.append(prepare) or run(*args, prepare=prepare))
    assert code.packed_bytes and jobs.trial(code, None, None).error is None
    assert len(jobs.checks) == 3 and packs[:4] == [True, True, True, False] and sum(packs) == 3


def test_a_length_that_masks_a_long_row_reaches_far_into_it():
    def masked(longest):
        a, lengths = te.placeholder((8, 4096), name="A"), te.placeholder((8,), "int32", "lengths")
        k = te.reduce_axis((0, longest), "k")
        total = te.compute((8,), lambda i: te.sum(te.if_then_else(k < lengths[i], a[i, k], 0.0), k), "C")
        return te.create_prim_func([a, lengths, total])

    error = judge(masked(4096))
    assert error(masked(4096)) is None
    assert error(masked(1024)).startswith("mismatch")
