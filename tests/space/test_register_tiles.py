import re
from random import Random

import numpy as np
import pytest

import sketchtune
from sketchtune import Target, design_space, te, workloads
from sketchtune.analysis.access import accesses
from sketchtune.analysis.constants import prepared
from sketchtune.analysis.stage import reducer
from sketchtune.builder import compile_func
from sketchtune.builder.cpu.keep_in_registers import REGISTER
from sketchtune.builder.cpu.lower import PASSES
from sketchtune.builder.passes import run_passes
from sketchtune.ir.stmt import For, Store, walk
from sketchtune.target.host import host_archs
from tests.builder.building import fenced
from tests.programs import assert_computes, extents, inputs_of, matmul


def target(arch="x86-64-v3", cores=2, l2_bytes=1 << 19):
    return Target("cpu", arch=arch, cores=cores, l1_bytes=1 << 15, l2_bytes=l2_bytes, l3_bytes=4 * l2_bytes)


def tiled(func, on):
    return [sketch for sketch in design_space(func, on) if "sum0" in sketch.planners]


def decided(sketch, **decisions):
    """The candidate with these decisions, where "height_s1" stands for "sum0/height.s1", and otherwise the usual."""
    named = {f"sum0/{name.replace('_', '.')}": decision for name, decision in decisions.items()}
    sketch.apply(named)  # which refuses any that does not fit
    return sketch.candidate(Random(0), named)


def skips(sketch):
    return "skip_zero_terms" in str(sketch.apply({}).trace)


def inner_loops(assembly):
    """The loops of one basic block that multiply and add, the longest first."""
    loops = re.findall(r"^(\.?L\w+):\n((?:\t.*\n)*?)\t(?:j\w+|b\.\w+|cbn?z\t\w+,)\s+\1$", assembly, re.MULTILINE)
    return sorted((body for _, body in loops if re.search("vfmadd|fmla", body)), key=len, reverse=True)


def assert_right(sch, on):
    inputs = inputs_of(sch.original)
    expected = sketchtune.evaluate(sch.original, *inputs)
    np.testing.assert_array_equal(sketchtune.build(sch, on if on.arch in host_archs() else "cpu")(*inputs), expected)


@pytest.mark.parametrize(
    ("arch", "rows", "columns", "register"),
    [
        ("x86-64-v3", 6, 16, r"%ymm\d+$"),
        ("x86-64-v3", 4, 24, r"%ymm\d+$"),
        ("x86-64-v4", 6, 64, r"%zmm\d+$"),
        ("x86-64-v4", 12, 32, r"%zmm\d+$"),
        ("aarch64", 6, 16, r"(?<=fmla\t)v\d+"),
        ("aarch64", 8, 12, r"(?<=fmla\t)v\d+"),
    ],
)
def test_the_usual_tiles_are_offered_and_their_inner_loop_spills_nothing(arch, rows, columns, register):
    on = target(arch, cores=1)
    sketch = tiled(matmul(4 * rows, 2 * columns, 256), on)[0]
    sch = decided(sketch, width=columns, height_s1=rows, unroll=4, terms=256)
    loop, *_ = inner_loops(compile_func(sch.func, on).assembly)
    sums = [line for line in loop.splitlines() if re.search("vfmadd|fmla", line)]
    accumulators = rows * columns * 4 // on.vector_bytes
    assert len(sums) == accumulators * 4
    assert len({re.search(register, line).group() for line in sums}) >= accumulators
    assert not re.search(r"%rsp|\bsp\b", loop)
    if arch in host_archs():
        assert_right(sch, on)


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("GMM", {"m": 67, "n": 53, "k": 37}),
        ("C2D", {"h": 13, "w": 17, "ci": 8, "co": 40, "kernel": 3, "stride": 1, "padding": 1}),
        ("C2D", {"h": 19, "w": 29, "co": 16}),
        ("GRP", {"h": 9, "w": 15, "ci": 16, "co": 16}),
        ("DEP", {"h": 7, "w": 23, "c": 20}),
        ("T2D", {"h": 3, "w": 5, "ci": 8, "co": 24}),
        ("C2D_NCHW", {"h": 7, "w": 9, "ci": 5, "co": 20}),
    ],
)
@pytest.mark.parametrize("constant", [False, True])
def test_tiles_that_cut_edges_and_tails_are_right(name, sizes, constant):
    func = workloads.get(name, **sizes).with_attr("layout_free_buffers", [1] * constant)
    sketches = tiled(func, target())
    assert sketches
    for sketch in sketches[:2]:
        assert_right(sketch.sample(int(constant)), target())


def test_constant_weights_are_packed_whole_in_the_order_in_which_they_are_read():
    func = workloads.get("C2D_NCHW", h=7, w=7, ci=32, co=48).with_attr("layout_free_buffers", [1])
    sch = decided(tiled(func.with_attr("winograd", False), target())[0], vector="s2", width=16)
    (packed,) = {access.buffer for access in accesses(prepared(sch.func)) if access.write}
    (width,) = {loop.extent for loop in walk(prepared(sch.func)) if isinstance(loop, For) and loop.kind == "vectorized"}
    assert packed.shape == (48 // width, 32, 3, 3, width)


def test_padding_is_skipped_or_made_for_each_block():
    func = workloads.get("C2D", h=56, w=56, ci=64, co=64, kernel=3, stride=1, padding=1)
    func = func.with_attr("layout_free_buffers", [1]).with_attr("winograd", False)
    skipping, copying = (
        next(sketch for sketch in tiled(func, target()) if skips(sketch) == wanted) for wanted in (True, False)
    )
    assert "PadInput" not in skipping.sample(0).func.script()
    assert extents(decided(copying, make_0="block", split="rows"), "PadInput")[-3] < 58


def test_a_long_sum_is_cut_into_blocks_that_a_small_cache_holds():
    on, func = target(l2_bytes=1 << 15), matmul(40, 48, 3000, relu=True)
    sketch = tiled(func, on)[0]
    sch = decided(sketch)
    assert {site.name: site.decision for site in sketch.sites}["sum0/terms"] < 3000
    assert compile_func(sch.func, on).workspace_bytes <= on.cores * on.l2_bytes
    assert_right(sch, on)


def test_an_operand_that_is_broadcast_from_a_column_is_packed_too():
    a, b, k = te.placeholder((16, 25), name="A"), te.placeholder((16, 512), name="B"), te.reduce_axis((0, 16), "k")
    func = te.create_prim_func([a, b, te.compute((25, 512), lambda i, j: te.sum(a[k, i] * b[k, j], k), name="C")])
    sch = decided(tiled(func, target())[0])
    assert {buffer.name for buffer in sch.func.root.allocs} == {"A_global", "B_global"}
    assert_computes(sch, lambda a, b: a.T @ b)


def test_all_phases_of_a_transposed_convolution_run_in_parallel():
    func = workloads.get("T2D", ci=64, co=96).with_attr("layout_free_buffers", [1])
    for sketch in tiled(func, target(cores=16)):
        nest = sketch.candidate(Random(0), {"sum0/make.0": "whole"}).func.root.body[-1]
        assert nest.kind == "parallel" and nest.extent >= 16


def test_sums_stay_in_registers_while_terms_on_the_padding_are_skipped():
    func = workloads.get("C2D_NCHW", h=7, w=7, ci=512, co=32).with_attr("layout_free_buffers", [1])
    skipping = [sketch for sketch in tiled(func, target(cores=1)) if skips(sketch)]
    assert skipping
    for sketch in skipping:
        lowered = run_passes(sketch.sample(0).func, target(cores=1), PASSES)
        sums = [stmt for stmt in walk(lowered.root.body) if isinstance(stmt, Store) and reducer(stmt)]
        assert {store.buffer.scope for store in sums} == {REGISTER}


def test_an_operand_may_be_computed_within_the_loops_that_pack_it():
    a, b, k = te.placeholder((2, 24, 16)), te.placeholder((24, 2, 16)), te.reduce_axis((0, 16))
    scaled = te.compute((2, 16, 24), lambda h, d, j: b[j, h, d] * 0.5)
    func = te.create_prim_func([a, b, te.compute((2, 24, 24), lambda h, i, j: te.sum(a[h, i, k] * scaled[h, k, j], k))])
    sketch, inputs = tiled(func, Target(cores=2))[0], inputs_of(func)
    for seed in range(12):
        np.testing.assert_array_equal(
            sketchtune.build(sketch.sample(seed))(*inputs), sketchtune.evaluate(func, *inputs)
        )


def test_each_choice_is_a_site_of_its_own():
    (sketch,) = design_space(matmul(512, 512, 1024), target())
    wanted = {"sum0/pack.1": "none"}
    names = {site.name.removeprefix("sum0/") for site in sketch.plan(wanted)[1]}
    assert names >= {
        "vector",
        "width",
        "height.s1",
        "unroll",
        "order",
        "split",
        "pack.0",
        "terms",
        "columns",
        "prefetch",
    }
    assert sketch.size > 100_000


def test_a_decision_by_name_that_does_not_fit_is_refused_with_what_would():
    (sketch,) = design_space(matmul(64, 64, 64), target())
    with pytest.raises(
        sketchtune.ScheduleError, match=r"7 does not fit the site 'sum0/width'; it takes one of \[8, 16"
    ):
        sketch.apply({"sum0/width": 7})
    with pytest.raises(sketchtune.ScheduleError, match="the sites are sum0/vector, sum0/width"):
        sketch.apply({"width": 8})


@pytest.mark.parametrize("order", ["rows", "columns"])
@pytest.mark.parametrize("place", ["none", "whole", "block"])
def test_blocks_of_terms_are_right_in_any_order_and_with_any_packing(order, place):
    (sketch,) = design_space(matmul(70, 90, 101, relu=True), on := target())
    assert_right(decided(sketch, order=order, split=order, pack_0=place, pack_1=place, terms=51, rows=36), on)


def test_an_operand_that_is_not_packed_can_be_prefetched():
    on = target(l2_bytes=1 << 16)
    (sketch,) = design_space(matmul(24, 256, 128), on)
    plain, ahead = (decided(sketch, pack_1="none", prefetch=distance) for distance in (0, 8))
    assert (
        "prefetch" in compile_func(ahead.func, on).assembly and "prefetch" not in compile_func(plain.func, on).assembly
    )
    assert_right(ahead, on)


def test_gathered_rows_are_prefetched_and_only_the_indices_that_are_used_are_checked():
    table, chosen, k = te.placeholder((600, 32)), te.placeholder((9, 13), "int64"), te.reduce_axis((0, 10))
    func = te.create_prim_func([table, chosen, te.compute((9, 32), lambda b, j: te.sum(table[chosen[b, k], j], k))])
    on = target(host_archs()[-1], l2_bytes=1 << 16)
    kernel = sketchtune.build(decided(design_space(func, on)[0], prefetch=8), on)
    rows, picks = inputs_of(func)[0], fenced(np.random.default_rng(0).integers(0, 600, (9, 13)))
    picks[:, 10:] = 2**40
    assert "prefetch" in kernel.assembly
    np.testing.assert_array_equal(kernel(rows, picks), rows[picks[:, :10]].sum(1))
    picks[8, 9] = 600
    with pytest.raises(sketchtune.Error, match="must be 0 to 599"):
        kernel(rows, picks)


def grouped_convolution():
    func = workloads.get("GRP", h=8, w=8, ci=16, co=96, groups=2).with_attr("layout_free_buffers", [1])
    return next(filter(skips, tiled(func, target())))


@pytest.mark.parametrize(("width", "panel"), [(24, 24), (32, 48)])
def test_constant_weights_of_groups_are_packed_in_panels_that_straddle_no_two(width, panel):
    sch = decided(grouped_convolution(), width=width, unroll=4)
    assert [buffer.shape[-1] for buffer in sch.func.root.allocs if buffer.name == "weight_global"] == [panel]
    assert_right(sch, target())


def test_a_strip_of_pixels_can_go_through_all_the_groups_of_their_channels():
    sketch = grouped_convolution()
    (plan,), _ = sketch.plan({"sum0/width": 48, "sum0/split": "rows", "sum0/order": "rows", "sum0/columns": 96})
    assert plan.loops[plan.done - 1].extent == 2 and plan.loops[plan.done - 1].axis == 3
