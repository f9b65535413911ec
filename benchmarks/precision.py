"""Products of narrow factors beside the same in float32, and beside ONNX Runtime's integer product.

Each kernel is tuned for as long, and then those of a workload are timed in turns.
"""

import argparse
from functools import partial

import numpy as np

import sketchtune
from benchmarks.table import print_head, print_row
from benchmarks.timing import in_turns, median_times, natively
from sketchtune.ir import dtypes

CASES = {
    "GMM": {"m": 1024, "n": 1024, "k": 1024},
    "GEMV": {"m": 8192, "n": 8192},  # 256 MB in float32
    "DENSE": {},
    "C2D": {"h": 56, "w": 56, "ci": 64, "co": 64, "kernel": 3, "stride": 1, "padding": 1},
}
NARROW = ["float16", "bfloat16", "int8"]
SIDE = 1024
ROUNDS = 41  # some ten seconds, so that a spell in which a neighbour takes half a core decides no median


def tuned(func, args):
    options = {"target": args.target, "time_limit": args.time_limit}
    return sketchtune.tune(func, database=None, seed=0, progress=False, **options).kernel


def timer(kernel):
    values = np.random.default_rng(0).integers(-100, 100, 10007)
    arrays = [np.resize(values.astype(dtypes.numpy(param.dtype)), param.shape) for param in kernel.params]
    return natively(lambda calls: kernel.time(*arrays, repeats=calls) / calls)


def beside_float32(args):
    print("In brackets: the speed as a multiple of float32's.\n")
    print_head(["Workload", "float32, ms", *args.dtypes])
    for name in args.workloads:
        narrow = [dtype for dtype in args.dtypes if name != "DENSE" or dtypes.is_float(dtype)]
        funcs = {dtype: sketchtune.workloads.get(name, dtype=dtype, **CASES[name]) for dtype in ("float32", *narrow)}
        times = in_turns({dtype: timer(tuned(func, args)) for dtype, func in funcs.items()}, ROUNDS, 0)
        cells = {dtype: f"{times[dtype] * 1e3:.2f} ({times['float32'] / times[dtype]:.2f})" for dtype in narrow}
        label = " ".join([name, *(f"{size}={value}" for size, value in CASES[name].items())])
        print_row([label, f"{times['float32'] * 1e3:.2f}", *(cells.get(dtype, "") for dtype in args.dtypes)])


def extremes(dtype, seed):
    ends = np.iinfo(dtype)
    return np.random.default_rng(seed).choice([ends.min, ends.max], (SIDE, SIDE)).astype(dtype)


def onnx_product(a, b):
    """A function of `a`. The weights are an initializer, so ONNX Runtime packs them once."""
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    graph = helper.make_graph(
        [helper.make_node("MatMulInteger", ["a", "b"], ["c"])],
        "product",
        [helper.make_tensor_value_info("a", helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)],
        [helper.make_tensor_value_info("c", TensorProto.INT32, a.shape)],
        [numpy_helper.from_array(b, "b")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = sketchtune.Target().cores
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda a: session.run(None, {"a": a})[0]


def beside_onnx_runtime(args):
    import onnxruntime

    print(
        f"\nMatMulInteger at {SIDE}^3 in ONNX Runtime {onnxruntime.__version__}, with constant weights on both sides."
    )
    print("Every element is the least or the greatest of its type.\n")
    print_head(["Types", "Ours, ms", "Wrong sums", "ONNX Runtime, ms", "Wrong sums"])
    for types in (("int8", "int8"), ("uint8", "int8"), ("uint8", "uint8")):
        a, b = map(extremes, types, (0, 1))
        exact = a.astype(np.float64) @ b.astype(np.float64)
        func = sketchtune.workloads.einsum("ik,kj->ij", a, b, accumulate="int32").with_attr("layout_free_buffers", [1])
        sides = {"ours": tuned(func, args).bind(B=b), "theirs": onnx_product(a, b)}
        times = median_times({name: partial(side, a) for name, side in sides.items()}, ROUNDS)
        cells = [(f"{times[name] * 1e3:.2f}", f"{np.mean(side(a) != exact):.1%}") for name, side in sides.items()]
        print_row([" by ".join(types), *cells[0], *cells[1]])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(CASES), help=f"of {', '.join(CASES)}")
    parser.add_argument("--dtypes", nargs="+", default=NARROW)
    parser.add_argument("--time-limit", type=float, default=10, help="seconds of tuning for each kernel")
    parser.add_argument("--target", type=sketchtune.Target.of, default="cpu", help="such as cpu:arch=x86-64-v3")
    args = parser.parse_args()
    print(f"{args.target.model}, {args.target}.")
    beside_float32(args)
    if "int8" in args.dtypes:
        beside_onnx_runtime(args)


if __name__ == "__main__":
    main()
