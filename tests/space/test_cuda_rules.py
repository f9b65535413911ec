from dataclasses import replace
from random import Random

import numpy as np
import pytest

from harness.formulas import SMALL, example
from sketchtune import Schedule, ScheduleError, Target, build, design_space, evaluate, parse, te, workloads
from sketchtune.analysis import launch
from sketchtune.analysis.access import writes
from sketchtune.builder.tree import map_loops
from sketchtune.ir.stmt import For, walk
from sketchtune.schedule.primitives.cursor import child_blocks
from sketchtune.space.cuda.kernels import verify
from sketchtune.space.mutate import mutate
from sketchtune.space.sketch import sites_of
from tests.builder.cuda.schedules import sketches_with
from tests.fuzz.differential import check_round_trips
from tests.fuzz.programs import Program, arguments
from tests.programs import matmul, row_sums, two_stages
from tests.space.sketches import best_by_estimate, spread

H100 = Target("cuda", arch="sm_90")

PREFIX_SUM = """
def f(A: T.Buffer((40,)), B: T.Buffer((40,))):
    for i in range(40):
        B[i] = A[i] + T.if_then_else(i > 0, B[i - 1], 0)
"""


def own_sketches(func, target=H100):
    """Those of the default rules that the classic ones lack."""
    classic = {sketch.name for sketch in design_space(func, target, "classic")}
    return [sketch for sketch in design_space(func, target) if sketch.name not in classic]


def launches(sch):
    return [launch.launch(kernel) for kernel in sch.func.root.body]


def loops(sch):
    return [loop for loop in walk(sch.func.root.body) if isinstance(loop, For)]


def held(sch):
    return {buffer.name: storage for buffer, storage in launch.storage(sch.func.root.body[0]).items()}


def serially(sch):
    """A CPU kernel of the tree with no loop bound. The evaluator is too slow for copies that each thread repeats."""
    body = map_loops(sch.func.root.body, lambda loop: (For(loop.var, loop.body),))
    return build(replace(sch.func, root=replace(sch.func.root, body=body)))


def assert_keeps_result(sch):
    expected, actual = arguments(sch.original, 0), arguments(sch.original, 0)
    evaluate(sch.original, *expected)
    serially(sch)(*actual)
    for left, right in zip(actual, expected):
        np.testing.assert_allclose(left, right, rtol=1e-5, atol=1e-5)


def total(n):
    a, k = te.placeholder((n,), name="A"), te.reduce_axis((0, n), name="k")
    return te.create_prim_func([a, te.compute((), lambda: te.sum(a[k], axis=k), name="S")])


def column_sums(m, n):
    a, k = te.placeholder((m, n), name="A"), te.reduce_axis((0, m), name="k")
    return te.create_prim_func([a, te.compute((n,), lambda j: te.sum(a[k, j], axis=k), name="S")])


def squared(n):
    a, k = te.placeholder((n, n), name="A"), te.reduce_axis((0, n), name="k")
    return te.create_prim_func([a, te.compute((n, n), lambda i, j: te.sum(a[i, k] * a[k, j], axis=k), name="C")])


def layer_norm(m, n):
    a, k, r = te.placeholder((m, n), name="A"), te.reduce_axis((0, n), name="k"), te.reduce_axis((0, n), name="r")
    sums = te.compute((m,), lambda i: te.sum(a[i, k], axis=k), name="sums")
    centred = te.compute((m, n), lambda i, j: a[i, j] - sums[i] / n, name="centred")
    squares = te.compute((m,), lambda i: te.sum(centred[i, r] * centred[i, r], axis=r), name="squares")
    return te.create_prim_func([a, te.compute((m, n), lambda i, j: centred[i, j] / te.sqrt(squares[i] + 1), name="O")])


def scalar():
    a = te.placeholder((), name="A")
    return te.create_prim_func([a, te.compute((), lambda: a[()] + 1, name="B")])


@pytest.mark.parametrize("name", workloads.names())
def test_a_candidate_of_every_sketch_matches_numpy(name):
    func, (inputs, expected) = workloads.get(name, **SMALL[name][0]), example(name, **SMALL[name][0])
    for seed, sketch in enumerate(spread(design_space(func, H100))):
        sch = sketch.sample(seed)
        np.testing.assert_allclose(serially(sch)(*inputs), expected, rtol=1e-3, atol=1e-3)
        check_round_trips(sch)


@pytest.mark.parametrize(
    "func",
    [scalar(), total(9001), column_sums(130, 12), squared(11), layer_norm(5, 44), row_sums(3, 131), parse(PREFIX_SUM)],
    ids=["rank 0", "total", "columns", "read twice", "layer norm", "prime rows", "bare loop"],
)
def test_every_sketch_of_an_unusual_program_launches_and_keeps_its_result(func):
    for seed, sketch in enumerate(design_space(func, H100)):
        assert_keeps_result(sketch.sample(seed))


@pytest.mark.parametrize("seed", range(8))
def test_candidates_keep_the_result_of_random_programs(seed):
    rng = Random(seed)
    assert_keeps_result(rng.choice(design_space(parse(Program(rng).script()), H100)).sample(seed))


def test_a_loop_that_carries_values_runs_in_one_thread():
    for sketch in design_space(parse(PREFIX_SUM), H100):
        assert launches(sketch.sample(0)) == [launch.LaunchShape((1, 1, 1), (1, 1, 1), 1)]


def test_the_textbook_tile_is_the_usual_one_for_a_large_matmul():
    sch = design_space(matmul(4096, 4096, 4096), H100)[0].candidate(Random(0), {})
    a, b, sums = (held(sch)[name] for name in ("A_shared", "B_shared", "C_local"))
    assert a.box.sizes == b.box.sizes == (16, 128) and launches(sch)[0].threads == 256
    assert (sums.box.sizes, sums.copies, a.strides, a.copies) == ((4, 4), 4, (132, 1), 3)
    vectors = {writes(loop.body[0].definition)[0].name for loop in loops(sch) if loop.kind == "vectorized"}
    assert vectors == {"B_shared", "A_shared_local", "B_shared_local", "C"}


@pytest.mark.parametrize("name", ["GMM", "C2D", "SFM"])
def test_most_draws_of_the_default_rules_launch(name):
    rng, accepted = Random(0), []
    for sketch in own_sketches(workloads.get(name)) * 4:
        try:
            accepted.append(bool(sketch.candidate(rng)))
        except ScheduleError:
            accepted.append(False)
    assert np.mean(accepted) > 0.8


def test_classic_draws_are_screened_so_that_most_launch():
    (sketch,) = design_space(matmul(2048, 2048, 2048), H100, "classic")
    for seed in range(8):
        (kernel,) = sketch.candidate(Random(seed)).func.root.body
        assert 32 <= launch.launch(kernel).threads <= 1024 and launch.shared_bytes(kernel) <= 48 * 1024


def test_prime_sizes_get_whole_warps_by_default_and_still_launch_under_the_classic_rules():
    func = matmul(1031, 1031, 1031)
    assert launches(design_space(func, H100)[0].sample(0))[0].threads % 32 == 0
    assert launches(design_space(func, H100, "classic")[0].sample(0))[0].threads == 1


def test_a_long_reduction_with_few_outputs_is_split_between_blocks():
    first, second = launches(design_space(matmul(64, 64, 65536), H100)[0].sample(0))
    assert first.blocks >= 64 and second.blocks * second.threads <= 64 * 64 * 64


def test_the_parts_of_a_split_reduction_are_not_split_again():
    assert max(len(launches(sketch.sample(0))) for sketch in own_sketches(workloads.get("GEMV"))) == 2


def test_split_reductions_keep_the_result():
    candidates = [sketch.sample(0) for sketch in own_sketches(matmul(8, 8, 1024, relu=True))]
    split = [
        sch for sch in candidates if any(block.name == "C_rf_update" for block in child_blocks(sch.func.root.body))
    ]
    assert split
    assert_keeps_result(split[0])


def test_only_an_arch_with_asynchronous_copies_gets_a_pipeline():
    func = matmul(1024, 1024, 1024)
    for arch in ("sm_80", "sm_90", "sm_100", "sm_120"):
        assert launch.PIPELINE_STAGES in str(design_space(func, Target("cuda", arch=arch))[0].apply({}).trace)
    assert not sketches_with(func, "cuda:arch=sm_75", launch.PIPELINE_STAGES)


def test_a_matrix_times_itself_is_tiled():
    assert np.prod(held(own_sketches(squared(2048))[0].sample(0))["C_local"].box.sizes) >= 4


@pytest.mark.parametrize("func", [workloads.get("SFM", m=512, n=1024), layer_norm(512, 1024)], ids=["softmax", "norm"])
def test_row_reductions_share_one_kernel_with_their_consumer(func):
    sch = own_sketches(func)[0].sample(0)
    (shape,) = launches(sch)
    assert shape.blocks * shape.block[1] == 512
    assert [loop.extent for loop in loops(sch) if loop.kind == "vectorized"] == [4, 4, 4]


def test_a_sum_to_a_scalar_takes_two_levels():
    shapes = [launches(sketch.sample(0)) for sketch in own_sketches(total(1 << 24))]
    assert any(len(two) == 2 and two[0].blocks >= H100.cores and two[1].blocks == 1 for two in shapes)


def test_an_element_wise_chain_is_one_kernel_of_wide_loads():
    (sketch,) = own_sketches(two_stages(1 << 22))
    sch = sketch.sample(0)
    assert [loop.thread or loop.kind for loop in loops(sch)] == ["blockIdx.x", "threadIdx.x", "vectorized"]
    assert loops(sch)[-1].extent == 4


def test_mutation_changes_the_thread_binding():
    (sketch,) = design_space(two_stages(4096), H100, "classic")
    parent, rng = sketch.sample(0), Random(0)
    changes = [mutate(sites_of(parent.trace), rng) for _ in range(40)]
    children = {launches(sketch.candidate(rng, list(change.values())))[0].threads for change in changes}
    assert children == {32, 64, 128, 256, 512, 1024} - {launches(parent)[0].threads}


@pytest.mark.parametrize(
    ("decisions", "reason"),
    [
        ([[2, 1, 64, 1, 1], [2, 1, 64, 1, 1], [16, 8, 1]], "4096 threads in a block, and should have 32 to 1024"),
        ([[32, 1, 4, 1, 1], [32, 1, 4, 1, 1], [16, 8, 1]], "16 threads in a block"),
        ([[1, 1, 16, 8, 1], [1, 1, 16, 8, 1], [1, 128, 1]], "131072 bytes of shared memory, and the limit is 49152"),
        ([[1, 16, 8, 1, 1], [1, 16, 8, 1, 1], [16, 8, 1]], "256 virtual threads"),
    ],
)
def test_what_cannot_launch_is_rejected_with_the_reason(decisions, reason):
    (sketch,) = design_space(matmul(128, 128, 128), H100, "classic")
    with pytest.raises(ScheduleError, match=reason):
        sketch.candidate(Random(0), decisions)


def test_a_grid_past_65535_in_y_is_rejected():
    sch = Schedule(two_stages(70000))
    sch.bind(sch.get_loops("B")[0], "blockIdx.y")
    with pytest.raises(ScheduleError, match="70000 blocks along y"):
        verify(sch, H100)


def test_rules_of_ones_own_get_their_unbound_nests_bound():
    (sketch,) = design_space(two_stages(4096), H100, [lambda sch, block, target: [sch]])
    assert [shape.blocks * shape.threads for shape in launches(sketch.sample(0))] == [4096, 4096]


def test_threads_may_take_a_fused_loop_that_is_split_across_its_seams():
    sch = Schedule(row_sums(196 * 64, 2))
    outer, inner = sch.split(sch.get_loops("S")[0], [None, 196])
    (a, b), (c, d) = sch.split(outer, [None, 4]), sch.split(inner, [None, 28])
    sch.reorder(a, c, b, d)
    for loop, thread in zip(sch.split(sch.fuse(a, c, b, d), [None, 64]), ("blockIdx.x", "threadIdx.x")):
        sch.bind(loop, thread)
    assert launches(sch) == [launch.LaunchShape((196, 1, 1), (64, 1, 1), 1)]


@pytest.mark.parametrize(
    ("func", "reason"),
    [
        (matmul(4, 4, 256), "gets no warp tiles, which need at least 64 outputs"),
        (workloads.get("GMM", m=2, n=64, k=256, dtype="float16"), "gets no tensor-core instruction"),
        (matmul(2, 2, 4), "threads cannot share a row"),
    ],
    ids=["few outputs", "thin product", "short rows"],
)
def test_a_rule_logs_why_it_passes_a_block_over(caplog, func, reason):
    with caplog.at_level("DEBUG", "sketchtune.space.cuda"):
        design_space(func, H100)
    assert reason in caplog.text


def test_a_rejected_candidate_is_logged_with_its_cause(caplog):
    def too_wide(sch, block, target):
        for loop in sch.get_loops(block)[:1]:
            sch.bind(loop, "threadIdx.x")
        return [sch]

    with caplog.at_level("DEBUG", "sketchtune.tuner"):
        assert not best_by_estimate(design_space(matmul(2048, 8, 8), H100, [too_wide]), Random(0))
    assert "was rejected: a kernel has 2048 threads in a block" in caplog.text
