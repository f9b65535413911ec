"""Trees with thread bindings keep their serial meaning, or are refused."""

import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import sketchtune
from harness.formulas import example
from sketchtune import Error, Schedule, Target, te, workloads
from tests.builder.cuda.schedules import SM_90, build, matmul, row_reduction, whole_numbers


def script(parameters, body):
    body = re.sub(r"bound\((\d+), (\S+?)\)", r'T.thread_binding(\1, thread="\2")', body)
    return sketchtune.parse(f"def main({parameters}):{body}")


def floats(**shapes):
    return ", ".join(f'{name}: T.Buffer({shape}, "float32")' for name, shape in shapes.items())


def agrees(run, program):
    func = getattr(program, "original", program)
    inputs = whole_numbers(func)
    assert_array_equal(run(program, *inputs), sketchtune.evaluate(func, *inputs))


def code(program, **options):
    return build(program, **options).source.partition("#endif")[2]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"m": 45, "n": 70, "k": 19},
        {"padded": True},
        {"stages": 2},
        {"stages": 4, "m": 33, "n": 36, "k": 44},
        {"stages": 3, "vector": 1, "k": 16},
    ],
    ids=str,
)
def test_a_tiled_matmul_is_exact(run, options):
    agrees(run, matmul(**options))


def test_a_fetch_is_done_once_by_all_threads_between_two_barriers():
    source = code(matmul())
    assert source.count("__syncthreads") == 2 and source.count("load_vector<4>") == 2
    assert f"shared[{2 * 32 * 8 * 4}]" in source and "Local<float, 16> C_local_" in source
    assert "__launch_bounds__(64)" in source and "#include" not in build(matmul()).source and "LL" not in source


def test_a_pipeline_has_one_barrier_and_copies_asynchronously_from_sm_80():
    sch = matmul(stages=3)
    assert code(sch).count("__syncthreads") == 1 and "wait_for_copies<1>" in code(sch)
    assert f"shared[{3 * 2 * 32 * 8 * 4}]" in code(sch)
    older = build(sch, Target("cuda", arch="sm_75"))
    a, b = whole_numbers(sch.original)
    assert "copy_async" not in older.source
    assert_array_equal(older.emulate(a, b), a @ b)


def test_whole_tiles_have_a_path_without_guards():
    inner_loops = re.findall(r"for \(int k_1_ .*?C_local_\[[^\n]*\*", code(matmul(70, 70, 64)), re.DOTALL)
    assert ["if (" in loop for loop in inner_loops] == [False, True]


def test_shared_memory_is_dynamic_above_48_kib(run):
    sch = matmul(32, 32, 448, depth=224)
    assert "extern __shared__" in code(sch) and "extern __shared__" not in code(matmul(32, 32, 384, depth=192))
    agrees(run, sch)


def test_shared_buffers_that_are_not_needed_together_overlap(run):
    func = script(floats(A=64, B=64), """
    for b in bound(1, blockIdx.x):
        with T.block():
            P = T.alloc_buffer(64, scope="shared")
            Q = T.alloc_buffer(64, scope="shared")
            R = T.alloc_buffer(64, scope="shared")
            for t in bound(64, threadIdx.x): P[t] = A[t]
            for t in bound(64, threadIdx.x): Q[t] = P[63 - t] * 2
            for t in bound(64, threadIdx.x): R[t] = Q[(t + 7) % 64] + 1
            for t in bound(64, threadIdx.x): B[t] = R[t // 2]
    """)  # fmt: skip
    assert "shared[512]" in code(func)
    agrees(run, func)


@pytest.mark.parametrize(
    ("lanes", "options"),
    [
        (11, {}),
        (16, {"together": 26}),
        (26, {"together": 16}),
        (26, {"together": 16, "axes": "xy"}),
        (5, {"together": 37, "axes": "xz"}),
        (100, {"together": 3, "reducer": te.min, "dtype": "int8"}),
        (1024, {"dtype": "float64"}),
        (33, {"reducer": te.max, "dtype": "float16"}),
    ],
)
def test_threads_reduce_together_in_any_number_and_along_any_axis(run, lanes, options):
    sch = row_reduction(41, lanes * 2 + 3, lanes, **options)
    assert "shuffle_down" in code(sch) or options["together"] > 32
    (param, _), rng = sch.original.params, np.random.default_rng(0)
    a = rng.integers(-120, -1, param.shape).astype(param.dtype)  # an idle lane that offers 0 spoils a maximum
    assert_array_equal(run(sch, a), sketchtune.evaluate(sch.original, a))


def test_a_reduction_within_warps_needs_no_barrier():
    assert "__syncthreads" not in code(row_reduction(52, 100, 16, together=26))


def test_a_reduction_may_span_two_thread_axes(run):
    agrees(run, script(floats(A=(7, 3, 9), R=()), """
    for i in bound(7, threadIdx.y):
        for j in range(3):
            for k in bound(9, threadIdx.x):
                with T.block():
                    vi, vj, vk = T.axis.remap("RRR", [i, j, k])
                    with T.init(): R[()] = 5.0
                    R[()] += A[vi, vj, vk]
    """))  # fmt: skip


@pytest.mark.parametrize("guard", ["b * 32 + t < 45", "t % 3 == 1", "A[b, t] > 0"])
def test_no_barrier_is_under_a_guard_that_only_some_threads_pass(run, guard):
    agrees(run, script(floats(A=(2, 32), B=(2, 32)), f"""
    for b in bound(2, blockIdx.x):
        for t in bound(32, threadIdx.x):
            with T.block():
                S = T.alloc_buffer(32, scope="shared")
                if {guard}:
                    for u in bound(32, threadIdx.x): S[u] = A[b, u]
                    B[b, t] = S[31 - t] + S[0]
    """))  # fmt: skip


STEPS = {
    "a scalar count": "for t in range(n):",
    "a loaded count": "for t in range(N[0]):",
    "a count that an earlier step stores": "for s in range(2):\n      N[0] += 1\n      for t in range(N[0]):",
    "while": "while A[20] < 50:",
    "while, in a loop": "for s in range(2):\n      A[20] = 1.0\n      while A[20] < 50:",
    "if": "for t in range(9):\n      if A[20] < 50:",
}


def ends_in_time(run, program, *arguments):
    """Compare a program that works in place with the evaluator. A loop to 2^31 would hang, so none may be emitted."""
    assert not re.search(r"< 2147483647; ", code(program))
    func = getattr(program, "original", program)
    copied = [argument.copy() if isinstance(argument, np.ndarray) else argument for argument in arguments]
    assert_array_equal(run(program, *arguments), sketchtune.evaluate(func, *copied))


@pytest.mark.parametrize("steps", STEPS)
def test_time_steps_that_data_decide_end_for_all_threads_together(run, steps):
    func = script('M: T.Buffer(1, "int32"), n: T.int32, ' + floats(X=40, Y=40), f"""
    A = T.alloc_buffer(40)
    B = T.alloc_buffer(40)
    N = T.alloc_buffer(1, "int32")
    N[0] = M[0]
    for i in range(40): A[i] = X[i]
    {STEPS[steps]}
        for i in range(1, 39): B[i] = A[i - 1] + A[i + 1]
        for i in range(1, 39): A[i] = B[i]
    for i in range(40): Y[i] = A[i]
    """)  # fmt: skip
    sch = sketchtune.design_space(func, SM_90)[0].sample(0)
    assert "__syncthreads" in code(sch)
    for count in 0, 3:
        ends_in_time(run, sch, np.array([count], "int32"), count, np.arange(40, dtype="float32") % 3 + 1)


@pytest.mark.parametrize(
    "steps",
    [
        # The guard lies in each phase.
        """for k in range(2147483647):
            for t in bound(32, threadIdx.x):
                if k < N[b]: S[b, t] = B[b, t] + 1
            for t in bound(32, threadIdx.x):
                if k < N[b]: B[b, t] = S[b, 31 - t]""",
        # The threads are outside the steps.
        """for t in bound(16, threadIdx.x):
            for v in bound(2, vthread.x):
                for k in range(N[b]):
                    with T.block():
                        R = T.alloc_buffer(16, scope="shared")
                        for u in bound(16, threadIdx.x): R[u] = A[b, u] + k
                        B[b, t * 2 + v] += R[15 - t]""",
        # The loop's only phase changes the condition.
        """while B[b, 7] < N[b] * 2:
            for t in bound(32, threadIdx.x): B[b, t] += 1""",
        """for k in range(4):
            if B[b, 7] > N[b]:
                for t in bound(32, threadIdx.x): B[b, t] -= 2
            else:
                for t in bound(32, threadIdx.x): B[b, 31 - t] += 3""",
    ],
    ids=["guards in phases", "threads outside", "while", "if and else"],
)
def test_each_block_takes_its_own_steps(run, steps):
    func = script('N: T.Buffer(3, "int32"), ' + floats(A=(3, 32), B=(3, 32)), f"""
    S = T.alloc_buffer((3, 32))
    for b in bound(3, blockIdx.x):
        for t in bound(32, threadIdx.x): B[b, t] = A[b, t]
        {steps}
        for t in bound(32, threadIdx.x): B[b, t] *= 2
    """)  # fmt: skip
    ends_in_time(run, func, np.array([3, 0, 5], "int32"), whole_numbers(func)[1])


def test_a_condition_of_each_thread_may_not_change_in_the_thread_loops_under_it():
    with pytest.raises(Error, match="may differ between threads"):
        build(script(floats(A=4, B=(32, 4)), """
    for t in bound(32, threadIdx.x):
        if B[t, 0] > 0:
            for u in bound(4, threadIdx.y): B[t, u] = A[u]
    """))  # fmt: skip


@pytest.mark.parametrize(("offset", "vectors"), [(0, ["4"]), (1, []), (2, ["2"]), (8, ["4"])])
def test_a_load_is_as_wide_as_its_offset_allows(run, offset, vectors):
    func = script(floats(A=140, B=128), f"""
    for t in bound(32, threadIdx.x):
        for i in T.vectorized(4): B[t * 4 + i] = A[t * 4 + i + {offset}] * 2
    """)  # fmt: skip
    assert re.findall(r"load_vector<(\d)", code(func)) == vectors and "store_vector" in code(func)
    agrees(run, func)


def test_a_grid_may_pass_65535_in_y_and_z(run):
    func = script(floats(A=(70000, 2), B=(70000, 2), C=66000), """
    for i in bound(70000, blockIdx.y):
        for j in bound(2, blockIdx.x): B[i, j] = A[i, j] + j
    for i in bound(66000, blockIdx.z): C[i] = A[i, 1]
    """)  # fmt: skip
    (a,) = whole_numbers(func)
    b, c = run(func, a)
    assert_array_equal(b, a + np.arange(2))
    assert_array_equal(c, a[:66000, 1])


def test_offsets_past_2_to_the_31_have_64_bits():
    kernel = build(script(f'A: T.Buffer((3, 4), "int8", strides=({2**30 + 2**29}, 1)), B: T.Buffer((3, 4), "int8")', """
    for i in bound(3, blockIdx.x):
        for j in bound(4, threadIdx.x): B[i, j] = A[i, j]
    """))  # fmt: skip
    a = np.arange(12, dtype="int8").reshape(3, 4)
    assert_array_equal(kernel.emulate(a), a)
    assert re.search(r"B_\[[^L]*\] = A_\[.*LL", kernel.source)


@pytest.mark.parametrize("scope", ["local", "shared", "global"])
def test_data_that_cross_threads_or_blocks_get_a_memory_that_all_reach(run, scope):
    agrees(run, script(floats(A=(4, 40), B=(4, 40)), f"""
    P = T.alloc_buffer((4, 40), scope="{scope}")
    Q = T.alloc_buffer((4, 40), scope="{scope}")
    for b in bound(4, blockIdx.x):
        for t in bound(40, threadIdx.x): P[b, t] = A[b, t] + t
        for t in bound(20, threadIdx.x):
            for i in range(2): Q[b, t * 2 + i] = P[b, 39 - t * 2 - i]
    for b in bound(4, blockIdx.x):
        for t in bound(40, threadIdx.x): B[b, t] = Q[3 - b, t]
    """))  # fmt: skip


def test_what_is_bound_to_no_thread_is_done_once(run):
    agrees(run, script(floats(A=(2, 8, 8), B=(2, 8, 8)), """
    S = T.alloc_buffer((2, 8), scope="shared")
    for b in bound(2, blockIdx.x):
        for x in range(8): S[b, x] = 1.0
        for x in bound(8, threadIdx.x): S[b, x] += A[b, 0, x]
        for y in bound(8, threadIdx.y):
            for x in bound(8, threadIdx.x): B[b, y, x] = S[b, y] - S[b, x]
    """))  # fmt: skip


def test_an_unscheduled_program_runs_in_one_thread(run):
    (a,), expected = example("SFM", m=5, n=19)
    func = workloads.get("SFM", m=5, n=19)
    assert re.findall(r"// (.* threads)", code(func)) == ["1 blocks of 1 threads"]
    np.testing.assert_allclose(run(func, a), expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("for t in bound(63, threadIdx.x): B[t + 1] = B[t] + A[t]", "loop t .* threadIdx.x.* element of B"),
        ("for b in bound(64, blockIdx.x): B[0] += A[b]", "loop b .* blockIdx.x.* element of B.*rfactor"),
        ("for k in range(2):\n        for b in bound(63, blockIdx.x): B[b + k] += A[b]", "blocks may meet"),
        (
            "for k in range(2):\n        for b in bound(64, blockIdx.x): B[b] = A[b]\n        B[0] = B[1]",
            "loop b .* not around all of its nest",
        ),
        (
            "for i in bound(64, threadIdx.y):\n        for j in bound(32, threadIdx.x): B[i] += A[j]",
            r"2,048 threads \(32 by 64 by 1\)",
        ),
        ("for t in bound(64, laneIdx): B[t] = A[t]", "laneIdx"),
    ],
)
def test_bindings_that_cannot_keep_the_meaning_are_refused(body, message):
    with pytest.raises(Error, match=message):
        build(script(floats(A=64, B=64), f"\n    {body}"))


def test_too_much_shared_memory_is_refused():
    with pytest.raises(Error, match=r"262,144 bytes of shared memory \(A_shared 131,072, B_shared .*sm_90 has 232,448"):
        build(matmul(32, 32, 2048, depth=1024))


def test_names_never_reach_the_source_as_they_are(run):
    names = ["int", "threadIdx", 'x"); */ #include <y>\n', "größe", "9", "__syncthreads", "block", "shared"]
    inputs = [te.placeholder((4,), name=name) for name in names]
    total = te.compute((4,), lambda i: sum(tensor[i] for tensor in inputs), name="maximum")
    sch = Schedule(te.create_prim_func([*inputs, total]).with_attr("global_symbol", "main() {}"))
    sch.bind(sch.get_loops("maximum")[0], "threadIdx.x")
    assert code(sch).isascii() and "include <" not in code(sch) and build(sch)._compiled.cubin.registers
    agrees(run, sch)
