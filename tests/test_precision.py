"""Products of 8- and 16-bit factors with wide sums, from the workload to the kernel that is handed over."""

import ctypes
import pickle
import shutil
import subprocess
import sys
from random import Random

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import sketchtune
from harness.formulas import SMALL
from sketchtune import Error, Schedule, ScheduleError, Target, te, workloads
from sketchtune.analysis.access import reads
from sketchtune.analysis.stage import is_reduction
from sketchtune.cli.spelling import defined
from sketchtune.ir import dtypes
from sketchtune.ir.stmt import Block, walk
from sketchtune.runtime import dlpack
from tests.builder.cuda.schedules import SM_90
from tests.verify.test_check import judge, reduction

BFLOAT = dtypes.numpy("bfloat16")
TYPED = ["GMM", "C1D", "C2D", "C3D", "CAP", "DEP", "DIL", "GRP", "T2D", "CBR", "TBG", "C2D_NCHW", "GEMV"]


def inputs_of(func):
    """Values whose sums of products are exact in any order; for 8 bits, the extremes."""
    rng = np.random.default_rng(0)
    values = {"int8": [-128, 127, -1], "uint8": [255, 0, 128]}
    params = [param for param in func.params if param.role == "input"]
    return [rng.choice(values.get(p.dtype, [-3, 1, 2]), p.shape).astype(dtypes.numpy(p.dtype)) for p in params]


def in_doubles(name, sizes, inputs):
    return sketchtune.evaluate(workloads.get(name, dtype="float64", **sizes), *(a.astype(float) for a in inputs))


def best_guess(func, target="cpu"):
    return sketchtune.design_space(func, target)[0].candidate(Random(0), {})


def factor_types(sch):
    """The types in which the first reduction loads its operands."""
    blocks = [stmt.definition for stmt in walk(sch.func.root.body) if isinstance(stmt, Block)]
    return {buffer.dtype for buffer in reads(next(filter(is_reduction, blocks)))}


@pytest.mark.parametrize("name", TYPED)
def test_narrow_workloads_give_what_wide_ones_do_and_parse_back(name):
    sizes = SMALL[name][0]
    for dtype, accumulate in (("int8", "int32"), ("bfloat16", "float32")):
        func = workloads.get(name, dtype=dtype, **sizes)
        result = sketchtune.evaluate(func, *(inputs := inputs_of(func)))
        assert_array_equal(result, in_doubles(name, sizes, inputs).astype(accumulate), strict=True)
        assert sketchtune.parse(func.script()) == func


@pytest.mark.parametrize(
    ("name", "types", "message"),
    [
        ("GMM", {"dtype": "float8"}, "unknown dtype 'float8'"),
        ("GMM", {"dtype": "bool"}, "integer or a float"),
        ("GMM", {"accumulate": "float16"}, "float32 cannot be summed in float16; use accumulate=float32 or float64"),
        ("GMM", {"dtype": "float16", "accumulate": "bfloat16"}, "cannot be summed"),
        ("GMM", {"dtype": "float16", "accumulate": "int32"}, "cannot be summed"),
        ("C2D", {"dtype": "int8", "accumulate": "int16"}, "use accumulate=int32 or int64"),
        ("C2D", {"dtype": "int8", "accumulate": "uint32"}, "cannot be summed"),
        ("SFM", {"dtype": "float16"}, "SFM is float32 only.*GMM, C1D"),
        ("DENSE", {"dtype": "int8"}, "GELU"),
        ("GMM", {"dtype": "int8", "types": 1}, "no size 'types'"),
    ],
)
def test_types_that_do_not_go_together_are_refused(name, types, message):
    with pytest.raises(Error, match=message):
        workloads.get(name, **types)


def test_the_command_line_spells_types():
    assert defined("gmm:dtype=int8, Accumulate=INT64,m=4") == workloads.get(
        "GMM", dtype="int8", accumulate="int64", m=4
    )


def test_integer_sums_wrap_and_operands_may_differ_in_sign():
    a, b = np.full((2, 70_000), 255, "uint8"), np.full(70_000, -128, "int8")
    result = sketchtune.evaluate(workloads.einsum("ik,k->i", a, b, accumulate="int32"), a, b)
    assert result.tolist() == [255 * -128 * 70_000 + 2**32] * 2


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_operands_with_reuse_are_converted_ahead_of_the_register_tile(dtype):
    sizes = {"m": 37, "n": 45, "k": 29}
    func = workloads.get("GMM", dtype=dtype, **sizes)
    sch = best_guess(func)
    assert factor_types(sch) == {func.params[-1].dtype}
    assert_array_equal(sketchtune.build(sch)(*(inputs := inputs_of(func))), in_doubles("GMM", sizes, inputs))


@pytest.mark.parametrize(("name", "dtype"), [("C2D", "bfloat16"), ("T2D", "float16")])
def test_convolutions_convert_as_they_pad(name, dtype):
    sizes = {"h": 8, "w": 8, "ci": 5, "co": 16, "kernel": 3, "padding": 1}
    func = workloads.get(name, dtype=dtype, **sizes)
    sch = best_guess(func)
    assert factor_types(sch) == {func.params[-1].dtype}
    assert_array_equal(sketchtune.build(sch)(*(inputs := inputs_of(func))), in_doubles(name, sizes, inputs))


def test_the_matrix_of_a_matrix_vector_product_stays_narrow():
    func = workloads.einsum("k,kj->j", (64,), (64, 64), dtype="bfloat16", accumulate="float32")
    kernel = sketchtune.build(best_guess(func.with_attr("layout_free_buffers", [1])))
    x, weights = inputs_of(func)
    assert 0 < kernel._compiled.packed_bytes < 2 * weights.nbytes
    assert_array_equal(kernel.bind(B=weights)(x), x.astype(float) @ weights.astype(float))


def test_a_cast_is_hoisted_only_if_every_read_has_it():
    a = te.placeholder((8,), "float16", "A")
    b = te.compute((8,), lambda i: a[i] * 0.1, "B")
    c = te.compute((8,), lambda i: te.if_then_else(i > 0, b[i - 1], 7).astype("float32"), "C")
    func, x = te.create_prim_func([a, c]), np.arange(8, dtype="float16")
    (sch := Schedule(func)).hoist_cast("B", 0, "float32")
    assert [buffer.dtype for buffer in sch.func.root.allocs] == ["float32"]
    assert_array_equal(sketchtune.evaluate(sch.func, x), sketchtune.evaluate(func, x))
    for block, dtype, message in (("B", "float64", "without a cast to float64"), ("C", "float64", "a parameter")):
        with pytest.raises(ScheduleError, match=message):
            Schedule(func).hoist_cast(block, 0, dtype)


def test_a_cuda_candidate_matches_in_the_emulator():
    sizes = {"m": 20, "n": 24, "k": 12}
    func = workloads.get("GMM", dtype="bfloat16", **sizes)
    result = sketchtune.build(best_guess(func, SM_90), SM_90).emulate(*(inputs := inputs_of(func)))
    assert_array_equal(result, in_doubles("GMM", sizes, inputs))


def test_the_check_catches_a_saturating_sum_of_pairs():
    def pairs(clamp):
        a, b = (te.placeholder((4, 128), "int8", name) for name in "AB")
        k = te.reduce_axis((0, 64), "k")

        def term(i):
            first, second = (a[i, 2 * k + n].astype("int32") * b[i, 2 * k + n].astype("int32") for n in range(2))
            return clamp(first + second)

        return te.create_prim_func([a, b, te.compute((4,), lambda i: te.sum(term(i), k), "C")])

    error_of = judge(right := pairs(lambda x: x))
    assert error_of(right) is None
    assert error_of(pairs(lambda x: te.min(x, 32767))).startswith("mismatch")  # wrong only for four times -128


@pytest.mark.parametrize("dtype", dtypes.HALVES)
def test_the_check_holds_half_factors_to_the_precision_of_their_sums(dtype):
    def wide(a, b):
        return a.astype("float32") * b.astype("float32")

    error_of = judge(right := reduction(64, wide, dtype=dtype))
    assert error_of(right) is None
    assert error_of(reduction(64, lambda a, b: (a * b).astype("float32"), dtype=dtype)).startswith("mismatch")
    error_of = judge(right := reduction(4096, wide, lambda x: x.astype(dtype), rows=16, dtype=dtype))
    assert error_of(right) is None
    assert error_of(reduction(4096, wide, lambda x: x.astype(dtype), skip=9, rows=16, dtype=dtype)).startswith("mis")


AXPY = """
def main(alpha: T.bfloat16, X: T.Buffer(9, "bfloat16"), Y: T.Buffer(9, "bfloat16"), Z: T.Buffer(9, "bfloat16")):
    for i in range(9):
        Z[i] = alpha * X[i] + Y[i] * T.bfloat16(0.1)
"""
X, Y = np.linspace(-4, 5, 18).astype(BFLOAT).reshape(2, 9)
ALPHA = BFLOAT.type(1.5)
Z = ALPHA * X + Y * BFLOAT.type(0.1)


class Foreign:
    """A bfloat16 tensor as PyTorch exports it."""

    def __init__(self, array):
        self.bits = array.view("uint16")

    def __dlpack__(self, **options):
        capsule = self.bits.__dlpack__(**options)
        dlpack.element_type(capsule)[0] = 4
        return capsule


def test_kernels_take_bfloat16_arrays_numbers_and_tensors():
    kernel, out = sketchtune.build(sketchtune.parse(AXPY)), np.zeros(9, BFLOAT)
    assert_array_equal(kernel(1.5, X, np.repeat(Y, 2)[::2]), Z, strict=True)
    kernel(ALPHA, Foreign(X), Y, Foreign(out))
    assert_array_equal(out, Z)
    with pytest.raises(Error, match="argument X has dtype float16, not bfloat16"):
        kernel(1.5, X.astype("float16"), Y)


def test_a_pickle_with_bfloat16_weights_loads_the_type_and_nothing_before_it_does():
    data = pickle.dumps(sketchtune.build(sketchtune.parse(AXPY)).bind(X=X, Y=Y))
    script = """
import pickle, sys, sketchtune
sketchtune.workloads.get("GMM", dtype="float16")
assert "ml_dtypes" not in sys.modules
sys.stdout.buffer.write(pickle.load(sys.stdin.buffer)(1.5).tobytes())
"""
    assert subprocess.run([sys.executable, "-c", script], input=data, stdout=subprocess.PIPE).stdout == Z.tobytes()


@pytest.mark.skipif(not shutil.which("cc"), reason="a shared library needs a linker")
def test_an_export_takes_bfloat16_as_its_bits(tmp_path):
    library, header = sketchtune.build(sketchtune.parse(AXPY), Target("cpu")).bind(Y=Y).export(tmp_path / "axpy.so")
    assert "int axpy(uint16_t alpha_, const uint16_t *X_, uint16_t *Z_);" in header.read_text()
    out = np.zeros(9, BFLOAT)
    assert ctypes.CDLL(str(library)).axpy(ctypes.c_uint16(int(ALPHA.view("uint16"))), X.ctypes, out.ctypes) == 0
    assert_array_equal(out, Z)
