"""The rarer scalar functions give NumPy's values: in the evaluator, on both targets, and under the check."""

import numpy as np
import pytest

import sketchtune
from sketchtune import Error, Schedule, te
from sketchtune.ir import dtypes, ops
from tests.builder.cuda.schedules import SM_90

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

REALS = [0.0, -0.0, 1e-4, 0.3, -0.7, 1.0, -1.0, 2.5, -9.0, 300.0, np.inf, -np.inf, np.nan]
CLOSE = {name: getattr(np, name) for name in (*ops.LIBRARY, "log1p", "logaddexp")}
EXACT = {name: getattr(np, name) for name in ("copysign", "nextafter", "fmod", "isfinite")}


def program(formulas, *arrays):
    inputs = [te.placeholder(array.shape, array.dtype, f"x{n}") for n, array in enumerate(arrays)]
    outputs = te.compute(arrays[0].shape, lambda i: tuple(formula(*(x[i] for x in inputs)) for formula in formulas))
    return te.create_prim_func([*inputs, *outputs])


def everywhere(formulas, *arrays):
    """The formulas' results from the evaluator, from a CPU's vectors and from the CUDA emulator."""
    func = program(formulas, *arrays)
    assert sketchtune.parse(func.script()) == func
    cpu, cuda = Schedule(func), Schedule(func)
    for block in cpu.get_child_blocks("root"):
        cpu.vectorize(cpu.split(cpu.get_loops(block)[0], [None, 4])[1])
    for block in cuda.get_child_blocks("root"):
        cuda.bind(cuda.get_loops(block)[0], "threadIdx.x")
    on_cuda = sketchtune.build(cuda, SM_90).emulate(*arrays)
    return sketchtune.evaluate(func, *arrays), sketchtune.build(cpu)(*arrays), on_cuda


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_math_functions_agree_with_numpy(dtype):
    a, b = (grid.ravel().astype(dtype) for grid in np.meshgrid(REALS, REALS))
    table = CLOSE | EXACT
    formulas = [lambda *xs, name=name: getattr(te, name)(*xs[: table[name].nin]) for name in table]
    for results in everywhere(formulas, a, b):
        for (name, function), result in zip(table.items(), results, strict=True):
            expected, error = function(*(a, b)[: function.nin]), 0 if name in EXACT else 8 * np.finfo(dtype).eps
            np.testing.assert_allclose(result, expected, error, error * (name == "logaddexp"), err_msg=name)


@pytest.mark.parametrize(("whole", "real"), [("int16", "bfloat16"), ("uint32", "float32"), ("int64", "float64")])
def test_bits_are_counted_and_reinterpreted(whole, real):
    width, x = dtypes.bits(whole), np.array([0, 1, -1.5, 3e4, -0.0, np.inf, 1e-3], dtypes.numpy(real))
    n = x.view(whole)
    patterns = [int(each) % 2**width for each in n]
    formulas = [lambda n, x: te.popcount(n), lambda n, x: te.clz(n)]
    formulas += [lambda n, x: te.reinterpret(real, n), lambda n, x: te.reinterpret(whole, x + x)]
    for counts, zeros, reals, bits in everywhere(formulas, n, x):
        assert list(counts) == [each.bit_count() for each in patterns]
        assert list(zeros) == [width - each.bit_length() for each in patterns]
        assert reals.tobytes() == x.tobytes() and bits.tobytes() == (x + x).tobytes()


def test_scaling_by_powers_of_two():
    x, n = np.array([1e-30, 3, -5, 1e30], "float32"), np.array([150, 0, -3, -160], "int32")
    formulas = [te.ldexp, lambda x, n: te.q_multiply_shift(n, 3 << 29, 31, -1)]
    scaled, fixed = sketchtune.build(program(formulas, x, n))(x, n)
    assert list(scaled) == list(np.ldexp(x, n)) and list(fixed) == [56, 0, -1, -60]


def test_only_types_of_one_width_are_reinterpreted():
    with pytest.raises(Error, match="float32 cannot be reinterpreted as a int16"):
        te.reinterpret("int16", te.placeholder(1)[0])


@pytest.mark.parametrize(
    "formulas",
    [
        [lambda x, n, f=f: getattr(te, f)(*[x, x + 2][: CLOSE[f].nin]) for f in CLOSE if f != "acosh"],
        [lambda x, n: te.acosh(x), lambda x, n: te.popcount(n)],
        [lambda x, n: x * te.reinterpret("float32", (n & 0x7F | 0x3F80) << 16), lambda x, n: n],
        [lambda x, n: te.reinterpret("float32", te.reinterpret("int32", x * 3) & -65536), lambda x, n: te.clz(n)],
    ],
)
def test_the_check_passes_them(formulas):
    func = program(formulas, np.zeros(512, "float32"), np.zeros(512, "int32"))
    assert sketchtune.measure(func, database=None).error is None
