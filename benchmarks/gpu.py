"""Tune workloads on the GPU from an empty database, check each kernel, and time it beside PyTorch with TF32 off.

PyTorch's matmul is cuBLAS, and its dense convolution is cuDNN. Both sides are timed alike: calls in a row are recorded
as a CUDA graph, and events time its replay. Prints a Markdown table, and fails if a kernel is wrong or a candidate
failed the numerical check.
"""

import argparse
import statistics
import sys
from collections import Counter
from functools import partial

import torch

import sketchtune
from benchmarks import with_torch
from benchmarks.table import print_head, print_row
from benchmarks.timing import ROUNDS
from sketchtune.ir.flops import flops
from sketchtune.report.text import duration, figure

# Sizes other than the defaults, and the seconds of tuning: six minutes in all.
WORKLOADS = {"GMM": ({"m": 4096, "n": 4096, "k": 4096}, 120), **dict.fromkeys(["SFM", "NRM", "DEP", "CBR"], ({}, 60))}
TOLERANCE = 1e-4  # of the largest value: well above float32's rounding in these sums, and below TF32's
TURN = 0.01  # seconds of calls in one graph
MOST_CALLS = 256
DELAY_CYCLES = 300_000  # the events and the graph are queued behind this, so that queueing them takes no device time
HEADINGS = "Workload", "Kernel", "GFLOP/s", "PyTorch", "Speed / PyTorch", "Right", "Trials", "Failed checks", "Failures"


def torch_timer(call, calls):
    """A function that gives the seconds that so many calls take."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):  # cuDNN picks its algorithm, and cuBLAS gets its workspace, before the recording
            call()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(calls):
            call()

    def seconds():
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(DELAY_CYCLES)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1000

    return seconds


def run(name, target, options):
    """Print one workload's row, and return whether all was right."""
    sizes, seconds = WORKLOADS[name]
    func = sketchtune.workloads.get(name, **sizes)
    peer = partial(with_torch.plain, name, sketchtune.workloads.sizes(name) | sizes)
    with sketchtune.Database(None) as db:
        settings = {"time_limit": options.time_limit or seconds, "seed": options.seed, "progress": False}
        result = sketchtune.tune(func, target=target, database=db, **settings)
        outcomes = Counter((record.error or "").partition(":")[0] for record in db.records(func))

    inputs = [torch.randn(param.shape, device="cuda") for param in func.params if param.role == "input"]
    call, back = peer(*(tensor.double() for tensor in inputs))
    expected = back(call())
    actual = torch.from_dlpack(result.kernel(*inputs)).reshape(expected.shape)
    right = bool((actual - expected).abs().max() <= TOLERANCE * expected.abs().max())

    calls = max(1, min(MOST_CALLS, int(TURN / result.latency)))
    sides = lambda: result.kernel.time(*inputs, repeats=calls), torch_timer(peer(*inputs)[0], calls)
    turns = [[side() / calls for side in sides] for _ in range(ROUNDS)]
    ours, theirs = map(statistics.median, zip(*turns))
    speeds = duration(ours), figure(flops(func) / ours / 1e9), duration(theirs), f"{theirs / ours:.2f}"
    failures = outcomes["mismatch"], outcomes.total() - outcomes[""] - outcomes["mismatch"]
    print_row([name, *speeds, "yes" if right else "NO", outcomes.total(), *failures])
    return right and not outcomes["mismatch"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", type=str.upper, help=f"some of {', '.join(WORKLOADS)}; by default all")
    parser.add_argument("--time-limit", type=float, help="seconds of tuning for each; by default 120 for GMM, else 60")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in WORKLOADS]:
        parser.error(f"unknown workload {unknown[0]}; the known ones are {', '.join(WORKLOADS)}")
    try:
        target = sketchtune.Target("cuda")
    except sketchtune.Error as error:
        sys.exit(str(error))

    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    torch.manual_seed(options.seed)
    print(f"{target.model}, {target.arch}; PyTorch {torch.__version__}, TF32 off; seed {options.seed}.\n")
    print_head(HEADINGS)
    with torch.no_grad():
        wrong = [name for name in options.names or WORKLOADS if not run(name, target, options)]
    if wrong:
        sys.exit(f"failed: {', '.join(wrong)}")


if __name__ == "__main__":
    main()
