"""What a call from Python costs, and what handing work to the pool's threads does: python -m benchmarks.calls"""

import timeit
import warnings

import numpy as np
import torch

import sketchtune
from benchmarks.table import print_head, print_row
from benchmarks.timing import in_turns, median_times, natively
from sketchtune.target.host import usable_cores

CALLS = 5000  # in a turn

# It writes all of C, so that C is allocated as a real kernel's is; what it takes natively is subtracted.
FILL = """
def fill(A: T.Buffer(8, "float32"), B: T.Buffer(8, "float32"), C: T.Buffer({n}, "float32")):
    for i in range({n}):
        C[i] = A[0] + B[0]
"""

# Just enough work for each thread to be given its share, and none that moves data between cores.
SHARES = """
def shares(A: T.Buffer(1024, "float32"), B: T.Buffer(({threads}, 1024), "float32")):
    for i in T.parallel({threads}):
        for r, j in T.grid(16, 1024):
            B[i, j] = B[i, j] * 0.5 + A[j]
"""


class Tensor:
    def __init__(self, array):
        self.__dlpack__ = array.__dlpack__


def call_costs(n):
    """Seconds for each form of a call with an output of `n` elements, beyond the kernel's own."""
    kernel = sketchtune.build(sketchtune.parse(FILL.format(n=n)))
    a, b = np.ones((2, 8), "float32")
    c, bound = kernel(a, b), kernel.bind(B=b)
    tensors = Tensor(a), Tensor(b), Tensor(c)
    x, y, z = map(torch.from_numpy, (a, b, c))
    operator = kernel.as_torch_op(f"fill_{n}")
    forms = {
        "`kernel(a, b, c)`": lambda: kernel(a, b, c),
        "`kernel(a, b, np.empty(...))`": lambda: kernel(a, b, np.empty(n, np.float32)),
        "`kernel(a, b)`": lambda: kernel(a, b),
        "`bound(a, c)`": lambda: bound(a, c),
        "`bound(a)`": lambda: bound(a),
        "`kernel(A=a, B=b, C=c)`": lambda: kernel(A=a, B=b, C=c),
        "three DLPack tensors": lambda: kernel(*tensors),
        "`kernel(a, b, c)` on PyTorch's tensors": lambda: kernel(x, y, z),
        "`kernel(a, b)` on PyTorch's tensors": lambda: kernel(x, y),
        "the kernel as a PyTorch operator": lambda: operator(x, y),
    }
    timers = {name: lambda form=form: timeit.timeit(form, number=CALLS) / CALLS for name, form in forms.items()}
    times = in_turns({"native": lambda: kernel.time(a, b, c, repeats=CALLS) / CALLS, **timers}, pause=0)
    return {name: times[name] - times["native"] for name in forms}


def dispatch_times(threads):
    """Seconds for one share on one thread, and for as many shares on as many threads."""
    timers = {}
    for count in (1, threads):
        kernel = sketchtune.build(sketchtune.parse(SHARES.format(threads=count)))
        arrays = np.ones(1024, "float32"), np.ones((count, 1024), "float32")
        timers[count] = natively(
            lambda calls, kernel=kernel, arrays=arrays: kernel.time(*arrays, repeats=calls) / calls
        )
    return in_turns(timers, pause=0).values()


def alternating_times():
    """Seconds for a parallel kernel, for a parallel operator of PyTorch's, and for one after the other."""
    kernel = sketchtune.compile(sketchtune.workloads.get("GMM", m=256, n=256, k=256), database=None)
    x, y = torch.randn(2, 1, 256, 256)
    calls = {"kernel": lambda: kernel(x, y), "torch": lambda: x @ y, "both": lambda: (kernel(x, y), x @ y)}
    return median_times(calls).values()


def main():
    warnings.simplefilter("ignore")
    if (threads := usable_cores()) > 1:  # before any call on tensors, after which the threads are PyTorch's
        alone, together = dispatch_times(threads)
        print_head(["Threads", "One share alone, us", "A share on each, us", "Dispatch, us"])
        print_row([threads, *(f"{seconds * 1e6:.2f}" for seconds in (alone, together, together - alone))])
        print()
    small, large = call_costs(8), call_costs(8192)
    print_head(["Call", "Output of 32 bytes, us", "Output of 32 KiB, us"])
    for name in small:
        print_row([name, f"{small[name] * 1e6:.2f}", f"{large[name] * 1e6:.2f}"])
    ours, theirs, both = alternating_times()
    print(f"\nA kernel and a product of PyTorch's in turns take {both / (ours + theirs):.2f} times their sum apart.")


if __name__ == "__main__":
    main()
