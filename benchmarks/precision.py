"""Products of narrow factors beside the same in float32: each is tuned for as long, and then all are timed in turns."""

import argparse

import numpy as np

import sketchtune
from benchmarks.table import print_head, print_row
from benchmarks.timing import in_turns, natively
from sketchtune.ir import dtypes

CASES = {
    "GMM": {"m": 1024, "n": 1024, "k": 1024},
    "GEMV": {"m": 8192, "n": 8192},  # 256 MB in float32
    "DENSE": {},
    "C2D": {"h": 56, "w": 56, "ci": 64, "co": 64, "kernel": 3, "stride": 1, "padding": 1},
}
NARROW = ["float16", "bfloat16", "int8"]


def timer(name, dtype, seconds):
    func = sketchtune.workloads.get(name, dtype=dtype, **CASES[name])
    kernel = sketchtune.tune(func, time_limit=seconds, database=None, seed=0, progress=False).kernel
    values = np.random.default_rng(0).integers(-100, 100, 10007)
    arrays = [np.resize(values.astype(dtypes.numpy(param.dtype)), param.shape) for param in func.params]
    return natively(lambda calls: kernel.time(*arrays, repeats=calls) / calls)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(CASES), help=f"of {', '.join(CASES)}")
    parser.add_argument("--dtypes", nargs="+", default=NARROW)
    parser.add_argument("--time-limit", type=float, default=20, help="seconds of tuning for each kernel")
    args = parser.parse_args()
    print(f"{sketchtune.Target('cpu')}. In brackets: the speed as a multiple of float32's.\n")
    print_head(["Workload", "float32, ms", *args.dtypes])
    for name in args.workloads:
        narrow = [dtype for dtype in args.dtypes if name != "DENSE" or dtypes.is_float(dtype)]
        times = in_turns({dtype: timer(name, dtype, args.time_limit) for dtype in ("float32", *narrow)}, pause=0)
        cells = {dtype: f"{times[dtype] * 1e3:.2f} ({times['float32'] / times[dtype]:.2f})" for dtype in narrow}
        label = " ".join([name, *(f"{size}={value}" for size, value in CASES[name].items())])
        print_row([label, f"{times['float32'] * 1e3:.2f}", *(cells.get(dtype, "") for dtype in args.dtypes)])


if __name__ == "__main__":
    main()
