"""Timing on a GPU. Calls in a row are recorded as a CUDA graph, events time its replay, and the sides take turns."""

import statistics
import sys
from functools import partial

import torch

import sketchtune
from benchmarks.timing import ROUNDS

TURN = 0.01  # seconds of calls in one graph
MOST_CALLS = 256
DELAY_CYCLES = 300_000  # the events and the graph are queued behind this, so that queueing them takes no device time


def device(seed):
    """Return the target, once PyTorch is set up and both are named."""
    try:
        target = sketchtune.Target("cuda")
    except sketchtune.Error as error:
        sys.exit(str(error))
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    torch.manual_seed(seed)
    print(f"{target.model}, {target.arch}; PyTorch {torch.__version__}, TF32 off; seed {seed}.\n")
    return target


def random_tensor(param):
    dtype = getattr(torch, param.dtype)
    if dtype.is_floating_point:
        return torch.randn(param.shape, dtype=dtype, device="cuda")
    return torch.randint(torch.iinfo(dtype).min, torch.iinfo(dtype).max, param.shape, dtype=dtype, device="cuda")


def beside(result, arrays, their_calls):
    """The seconds of one call of a tuned kernel, and then of each of PyTorch's calls."""
    calls = max(1, min(MOST_CALLS, int(TURN / result.latency)))
    sides = [partial(result.kernel.time, *arrays, repeats=calls), *(torch_timer(call, calls) for call in their_calls)]
    return list(map(statistics.median, zip(*([side() / calls for side in sides] for _ in range(ROUNDS)))))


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
