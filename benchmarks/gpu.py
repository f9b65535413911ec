"""Tune workloads on the GPU from an empty database, check each kernel, and time it beside PyTorch with TF32 off.

PyTorch's matmul is cuBLAS, and its dense convolution is cuDNN. Both sides get the same random inputs and give the same
type of result. They are timed alike and in turns: calls in a row are recorded as a CUDA graph, and events time its
replay. PyTorch may also have its operands laid out ahead as it likes them, and its best time counts. Prints a Markdown
table, and fails if a kernel is wrong or a candidate failed the numerical check.

Workloads are spelt as on the command line. `,result=float16` at the end adds a cast, which the kernel has to fuse.
"""

import argparse
import sys
from collections import Counter
from functools import partial

import torch

import sketchtune
from benchmarks import with_torch
from benchmarks.gpu_timing import beside, device, random_tensor
from benchmarks.table import print_head, print_row
from harness.casts import spelt
from sketchtune import workloads
from sketchtune.analysis.flops import flops
from sketchtune.report.text import duration, figure

LARGE, HALF = "gmm:m=4096,n=4096,k=4096", "dtype=float16,result=float16"
# With the seconds of tuning.
WORKLOADS = {
    LARGE: 20,
    "gmm:m=1024,n=1024,k=1024": 10,
    "sfm": 5,
    "nrm": 5,
    "dep": 10,
    "cbr": 10,
    f"{LARGE},dtype=float16": 15,
    f"{LARGE},dtype=bfloat16": 15,
    f"{LARGE},dtype=int8": 15,
    f"{LARGE},{HALF}": 15,
    f"c2d:batch=16,h=56,w=56,ci=64,co=64,kernel=3,stride=1,padding=1,{HALF}": 15,
    f"tbg:batch=8,seq=512,{HALF}": 10,
}
THIN = [
    *(f"gmm:m={rows},n=4096,k=4096,{HALF}" for rows in (1, 16, 64)),
    f"gmm:m=128,n=128,k=65536,{HALF}",
    *(f"{name}:m=4096,n={length}" for name in ("lnorm", "sfm") for length in (1024, 4096)),
]
OTHER_SECONDS = 10
TOLERANCE = 1e-4  # of the largest value: well above float32's rounding in these sums, and below TF32's
HEADINGS = "Workload", "Tuned for", "Kernel", "GFLOP/s", "PyTorch", "Speed / PyTorch", "Right", "Trials", "Failed"


def program(spelling):
    """A built-in workload's program, name and sizes."""
    name, _, settings = spelling.partition(":")
    known = workloads.sizes(name)
    given = dict(setting.split("=") for setting in settings.lower().split(",") if setting)
    sizes = {size: int(given.get(size, default)) for size, default in known.items()}
    return spelt(spelling), name.upper(), sizes


def peer(name, sizes, inputs, dtype):
    """PyTorch's call with this type of result. Only its matrix product can give a wider type than it takes."""
    if dtype == inputs[0].dtype:
        return with_torch.plain(name, sizes, *inputs)[0]
    if name != "GMM" or sizes["batch"] > 1:
        raise sketchtune.Error(f"PyTorch has no {name} from {inputs[0].dtype} to {dtype}; end the name with ,result=")
    multiply = partial(torch.mm, out_dtype=dtype) if dtype.is_floating_point else torch._int_mm
    return partial(multiply, inputs[0][0], inputs[1][0])


def in_each_layout(call):
    """The call as it is, with contiguous operands, and for a product with the second one stored by columns."""
    if not isinstance(call, partial):
        return [call]
    first, *others = (arg.contiguous() if torch.is_tensor(arg) else arg for arg in call.args)
    layouts = [call.args, (first, *others)]
    if call.func in (torch.matmul, torch.mm, torch._int_mm):
        layouts.append((first, others[0].mT.contiguous().mT))
    return [partial(call.func, *args, **call.keywords) for args in layouts]


def is_right(actual, name, sizes, inputs):
    call, back = with_torch.plain(name, sizes, *(tensor.double() for tensor in inputs))
    expected = back(call())
    tolerance = max(TOLERANCE, torch.finfo(actual.dtype).eps) if actual.is_floating_point() else 0
    return bool((actual.reshape(expected.shape) - expected).abs().max() <= tolerance * expected.abs().max())


def run(spelling, target, options):
    """Print one workload's row, and return whether all was right."""
    func, name, sizes = program(spelling)
    *inputs, output = arrays = [random_tensor(param) for param in func.params]
    their_call = peer(name, sizes, inputs, output.dtype)
    seconds = options.time_limit or WORKLOADS.get(spelling, OTHER_SECONDS)
    with sketchtune.Database(options.db) as db:
        result = sketchtune.tune(
            func, target=target, database=db, time_limit=seconds, seed=options.seed, progress=False
        )
        outcomes = Counter((record.error or "").partition(":")[0] for record in db.records(func))

    result.kernel(*arrays)
    right = is_right(output, name, sizes, inputs)
    ours, *layouts = beside(result, arrays, in_each_layout(their_call))
    theirs = min(layouts)
    speeds = duration(ours), figure(flops(func) / ours / 1e9), duration(theirs), f"{theirs / ours:.2f}"
    failed = ", ".join(f"{count} {kind}" for kind, count in outcomes.items() if kind) or 0
    print_row([f"`{spelling}`", f"{seconds:g} s", *speeds, "yes" if right else "NO", outcomes.total(), failed])
    return right and not outcomes["mismatch"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"by default {' '.join(WORKLOADS)}")
    parser.add_argument("--thin", action="store_true", help="thin products and norms in place of those")
    parser.add_argument("--time-limit", type=float, help="seconds of tuning for each; by default 5 to 20")
    parser.add_argument("--db", help="a new file to keep the records in; by default they are not kept")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    target = device(options.seed)
    print_head(HEADINGS)
    failures = []
    for spelling in options.workloads or (THIN if options.thin else WORKLOADS):
        try:
            if not run(spelling, target, options):
                failures.append(f"{spelling}: a kernel or a candidate gave a wrong result")
        except sketchtune.Error as error:
            failures.append(f"{spelling}: {error}")
    sys.exit("\n".join(failures) or 0)


if __name__ == "__main__":
    main()
