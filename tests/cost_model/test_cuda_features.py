from random import Random

import numpy as np
import pytest

from sketchtune import Schedule, Target, design_space, te, workloads
from sketchtune.analysis import launch, warp
from sketchtune.analysis.access import Access
from sketchtune.cost_model import cuda, extract
from sketchtune.cost_model.features import extract_all, kernels_of
from sketchtune.cost_model.stores import stores
from sketchtune.ir.expr import Buffer
from sketchtune.ir.index import Var
from tests.programs import matmul

H100 = Target("cuda", arch="sm_90")


def seconds(sch):
    return extract(sch.func, H100).seconds.sum()


def doubling(threads=256, across=False, blocks=True):
    a = te.placeholder((2048, 2048), name="A")
    sch = Schedule(te.create_prim_func([a, te.compute(a.shape, lambda i, j: a[i, j] * 2, name="B")]))
    loops = sch.get_loops("B")[:: -1 if across else 1]
    sch.reorder(*loops)
    outer, inner = sch.split(sch.fuse(*loops), [None, threads])
    sch.bind(inner, "threadIdx.x")
    if blocks:
        sch.bind(outer, "blockIdx.x")
    return sch


def classic_matmul(side, depth=(256, 8, 1), size=2048):
    (sketch,) = design_space(matmul(size, size, size), H100, "classic")
    return sketch.candidate(Random(0), [list(side), list(side), list(depth), 3, 3, 4])


@pytest.mark.parametrize(
    ("step", "stride", "vector", "expected"),
    [
        (1, 1, 1, warp.Request(width=1, used=128, moved=128, lines=1, conflicts=1)),
        (0, 1, 1, warp.Request(width=1, used=4, moved=32, lines=1, conflicts=1)),
        (1, 32, 1, warp.Request(width=1, used=128, moved=1024, lines=32, conflicts=32)),
        (1, 33, 1, warp.Request(width=1, used=128, moved=1024, lines=32, conflicts=1)),
        (4, 1, 4, warp.Request(width=4, used=512, moved=512, lines=4, conflicts=4)),
        (5, 1, 4, warp.Request(width=1, used=128, moved=640, lines=5, conflicts=1)),
    ],
    ids=["side by side", "broadcast", "one bank", "padded", "vectors", "misaligned vectors"],
)
def test_a_warps_request_is_counted_in_sectors_lines_and_banks(step, stride, vector, expected):
    lane, within = Var("lane", 32), Var("within", vector)
    access = Access(Buffer("A", (4096,)), (lane.index * step + within.index,), False, (lane, within), (), True)
    assert warp.request(access, [stride], {lane: np.arange(32)}, within, vector) == expected


@pytest.mark.parametrize(
    ("threads", "registers", "shared", "expected"),
    [(256, 32, 0, 8), (256, 128, 0, 2), (256, 32, 100_000, 2), (33, 255, 0, 4), (1024, 65, 0, 0), (32, 256, 0, 0)],
)
def test_occupancy_is_limited_by_threads_registers_and_shared_memory(threads, registers, shared, expected):
    assert launch.resident_blocks(threads, registers, shared, H100) == expected


@pytest.mark.parametrize("bad", [{"across": True}, {"threads": 2}, {"blocks": False}], ids=str)
def test_scattered_lanes_and_an_idle_device_rank_below_a_plain_copy(bad):
    assert seconds(doubling(**bad)) > 3 * seconds(doubling())


def test_register_tiles_rank_above_one_output_a_thread_and_above_spills():
    good = seconds(classic_matmul([16, 2, 16, 1, 4]))
    assert seconds(classic_matmul([128, 1, 16, 1, 1])) > 2 * good
    assert seconds(classic_matmul([8, 2, 8, 1, 16])) > 1.5 * good


def test_lanes_that_meet_in_a_bank_rank_below_lanes_side_by_side():
    (sketch,) = design_space(matmul(2048, 2048, 2048), H100, "classic")
    tall, wide = [16, 1, 128, 1, 1], [256, 1, 1, 8, 1]
    down, along = (
        sketch.candidate(Random(0), [*sides, [64, 32, 1], 0, 0, 4]) for sides in ((tall, wide), (wide, tall))
    )
    assert seconds(down) > 1.5 * seconds(along)


@pytest.mark.parametrize(("name", "sizes"), [("GMM", {"m": 2048, "n": 2048, "k": 2048}), ("C2D", {}), ("NRM", {})])
def test_the_default_rules_usual_candidate_ranks_above_classic_draws(name, sizes):
    sketches = design_space(workloads.get(name, **sizes), H100)
    classic = [seconds(sketches[-1].sample(seed)) for seed in range(5)]
    assert seconds(sketches[0].candidate(Random(0), {})) * 2 < np.median(classic)


def test_the_textbook_matmul_has_no_bank_conflicts():
    sketch = design_space(matmul(4096, 4096, 4096), H100)[0]
    func = sketch.candidate(Random(0), {}).func
    (kernel,), ways = func.root.body, []
    for store in stores(func):
        lanes = warp.first_warp(store.loops[::-1], launch.launch(kernel), 32)
        vector = store.loops[0].var if store.loops[0].kind == "vectorized" else None
        for access in store.accesses:
            if access.buffer.scope == "shared":
                request = warp.request(
                    access, launch.storage(kernel)[access.buffer].strides, lanes, vector, store.loops[0].extent
                )
                ways.append(request.conflicts / -(-request.used // 128))
    assert ways == [1, 1, 1, 1]


def test_a_large_half_product_ranks_by_its_instruction_and_never_above_the_devices_peak():
    func, best = workloads.get("GMM", m=4096, n=4096, k=4096, dtype="float16"), {}
    for sketch in design_space(func, H100):
        sch = sketch.candidate(Random(0), {}) if sketch.planners else sketch.sample(0)
        kind = next((word for word in ("copy_engine", "wgmma", "mma") if word in str(sch.trace)), "ordinary")
        best[kind] = min(seconds(sch), best.get(kind, 1))
    assert 2 * 4096**3 / 1e15 < best["copy_engine"] < best["wgmma"] < best["mma"] < best["ordinary"] / 5


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("GMM", {"m": 200, "n": 512, "k": 2048}),
        ("CBR", {}),
        ("GMM", {"m": 200, "n": 512, "k": 2048, "dtype": "int8"}),
        ("C2D", {"h": 28, "w": 28, "ci": 64, "co": 128, "kernel": 3, "stride": 1, "padding": 1, "dtype": "float16"}),
    ],
    ids=str,
)
def test_a_plan_is_estimated_as_the_schedule_that_it_becomes(name, sizes):
    errors = []
    for seed, sketch in enumerate(s for s in design_space(workloads.get(name, **sizes), H100) if s.is_all_planned):
        (plan,), sites = sketch.plan({}, Random(seed))
        (planned,) = extract_all([next(iter(sketch.planners.values())).nests(plan)], H100)
        made = extract(sketch.candidate(Random(0), [site.decision for site in sites]).func, H100)
        assert planned.rows.shape == made.rows.shape
        errors.append(abs(np.log(planned.seconds.sum() / made.seconds.sum())))
    assert np.median(errors) < 0.05 and max(errors) < 0.25


@pytest.mark.parametrize(("length", "is_kept"), [(1024, True), (1 << 18, False)])
def test_a_row_in_registers_saves_its_later_loads_if_it_fits_them(length, is_kept):
    sketches = design_space(workloads.get("SFM", m=4096, n=length), H100)
    plain, kept = (seconds(sketch.candidate(Random(0), {})) for sketch in sketches[:2])
    assert launch.KEEP_ROWS in str(sketches[1]) and (kept < plain if is_kept else kept == plain)


def test_every_store_has_as_many_finite_features():
    unscheduled = extract(workloads.get("SFM"), H100)
    tiled = extract(classic_matmul([16, 2, 16, 1, 4]).func, H100)
    assert unscheduled.rows.shape[1] == tiled.rows.shape[1]
    assert np.isfinite(np.concatenate([unscheduled.rows, tiled.rows])).all()


def test_every_feature_has_a_name_of_its_own_and_a_sentence():
    ((features, _),) = cuda.describe(kernels_of(doubling().func)[0][1], H100)
    values = {name: value for name, value, _ in features}
    assert len(values) == len(features) == extract(doubling().func, H100).rows.shape[1]
    assert all(sentence.endswith(".") for *_, sentence in features)
    assert (values["blocks"], values["threads"], values["read1_coalescing"]) == (16384, 256, 4)
