import numpy as np
import pytest

from sketchtune import Target, build, design_space, evaluate, parse
from sketchtune.analysis import launch
from tests.scatters import UPDATES, arguments, assert_gives, expected_of, scatter

CPU = Target("cpu", cores=2, l2_bytes=1 << 15)
GPU = Target("cuda", arch="sm_90")

CLUSTERS = """
def f(L: T.Buffer((600,), "int32"), X: T.Buffer((600, 24)), N: T.Buffer((5,), "int32"), S: T.Buffer((5, 24))):
    for row in range(600):
        with T.block("count"):
            i = T.axis.reduce(600, row)
            N[L[i]] += 1
        for column in range(24):
            with T.block("sum"):
                i, j = T.axis.remap("RS", [row, column])
                S[L[i], j] += X[i, j]
"""
TIME_STEPS = """
def f(L: T.Buffer((9000,), "uint8"), H: T.Buffer((256,), "int32")):
    for step in range(3):
        for row in range(9000):
            with T.block("count"):
                i = T.axis.reduce(9000, row)
                H[L[i]] += 1
        for row in range(9000):
            with T.block("move"):
                i = T.axis.spatial(9000, row)
                L[i] = T.Cast("uint8", H[L[i]] * i)
"""
IMAGES = """
def f(X: T.Buffer(({count}, 50, 101), "uint8"), H: T.Buffer(({count}, 16), "int64")):
    for image, row, column in T.grid({count}, 50, 101):
        with T.block("count"):
            b, y, x = T.axis.remap("SRR", [image, row, column])
            H[b, X[b, y, x] // 16] += 1
"""


def steps(sketch):
    return {instruction.name for instruction in sketch.trace.instructions}


def forks(kernel):
    return "call void @sketchtune_parallel" in kernel.source


@pytest.mark.parametrize("kinds", ["RS", "SS"])
@pytest.mark.parametrize("name", UPDATES)
def test_the_first_sketch_has_threads_and_all_are_right(name, kinds):
    func = scatter(UPDATES[name], 141 if "j" in UPDATES[name] else 8203, 11, 70, kinds)
    kernels, expected = [build(sketch.sample(0), CPU) for sketch in design_space(func, CPU)], expected_of(func)
    assert forks(kernels[0]) and len(kernels) > 1
    for kernel in kernels:
        assert_gives(kernel, func, expected)


def test_few_bins_are_private_and_many_have_owners():
    few, many = (design_space(scatter(UPDATES["rows"], 300, bins, 64), CPU)[0] for bins in (8, 3001))
    assert "privatize" in steps(few) and "partition_scatter" in steps(many)
    assert {"vectorize"} <= steps(few) & steps(many)
    assert_gives(kernel := build(many.sample(0), CPU), many.func, expected_of(many.func))
    assert forks(kernel)


def test_plain_loops_are_scheduled_alike():
    func = parse("""
def f(X: T.Buffer((20000,)), H: T.Buffer((8,), "int32")):
    for i in range(20000):
        b = T.Cast("int32", T.floor(X[i] * 4.0))
        if b >= 0 and b < 8:
            H[b] += 1
""")
    x, sketch = np.random.default_rng(0).standard_normal(20000, "float32"), design_space(func, CPU)[0]
    build(sketch.sample(0), CPU)(x, counts := np.zeros(8, "int32"))
    assert {"privatize", "parallel", "cache_label"} <= steps(sketch)
    assert np.array_equal(counts, np.histogram(x, 8, (0, 2))[0])


def test_a_sum_has_the_same_bits_at_any_number_of_threads():
    func = scatter(UPDATES["weights"], 20000, 11, 2)
    sch, results = design_space(func, Target("cpu", cores=4))[0].sample(0), []
    for cores in (1, 2, 4):
        arrays = arguments(func)
        arrays[2] = np.random.default_rng(0).standard_normal(arrays[2].shape, "float32")
        build(sch, Target("cpu", cores=cores))(*arrays)
        results.append(arrays[-1].tobytes())
    assert len(set(results)) == 1


@pytest.mark.parametrize("target", [CPU, GPU])
def test_two_scatters_may_share_a_loop(target):
    labels, x = np.arange(600, dtype="int32") ** 2 % 5, np.arange(600 * 24, dtype="float32").reshape(600, 24) % 7
    sketches = design_space(parse(CLUSTERS), target)
    assert "privatize" in steps(sketches[0])
    for sketch in sketches:
        counts, sums = np.zeros(5, "int32"), np.zeros((5, 24), "float32")
        kernel = build(sketch.sample(0), target)
        (kernel.emulate if target is GPU else kernel)(labels, x, counts, sums)
        assert np.array_equal(counts, np.bincount(labels)) and np.array_equal(sums, np.eye(5)[labels].T @ x)


def test_a_scatter_gets_threads_inside_a_loop_that_cannot():
    func = parse(TIME_STEPS)
    expected, actual = ([np.arange(9000).astype("uint8"), np.zeros(256, "int32")] for _ in range(2))
    sketch = design_space(func, CPU)[0]
    build(sketch.sample(0), CPU)(*actual)
    evaluate(func, *expected)
    assert {"privatize", "parallel"} <= steps(sketch) and all(map(np.array_equal, actual, expected))


@pytest.mark.parametrize(("count", "cores"), [(3, 2), (3, 4)])
def test_each_image_gets_its_own_histogram(count, cores):
    target, x = Target("cpu", cores=cores), np.random.default_rng(0).integers(0, 256, (count, 50, 101), "uint8")
    kernels = [build(sketch.sample(0), target) for sketch in design_space(parse(IMAGES.format(count=count)), target)]
    assert forks(kernels[0])
    for kernel in kernels:
        kernel(x, counts := np.zeros((count, 16), "int64"))
        assert np.array_equal(counts, [np.bincount(image.ravel() // 16) for image in x])


@pytest.mark.parametrize("name", ["count", "two bins", "from floats", "rows", "last writer"])
def test_a_gpu_has_threads_in_each_kernel(name):
    func = scatter(UPDATES[name], 301, 11, 6)
    own = [sketch.sample(0) for sketch in design_space(func, GPU) if "bind_scatter" in sketch.rules]
    assert own
    for sch in own:
        assert all(launch.launch(kernel).threads > 1 for kernel in sch.func.root.body)
        assert_gives(build(sch, GPU).emulate, func, expected_of(func))
