"""A small database with real traces and made-up times, for the tests of what reads one."""

import sketchtune
from sketchtune import Database, Target, Trace, workloads
from sketchtune.database import Trial

SMALL = "gmm:m=16,n=16,k=16"
GMM = workloads.get("GMM", m=16, n=16, k=16)
GPU = Target("cuda", arch="sm_90")
OTHER_CPU = Target("cpu", cores=64, arch="aarch64", model="Another processor", extensions="dotprod")
HOSTILE = (
    "=1+1 <script>document.title='ran'</script><img src=x onerror=alert(1)>\"\"\" '$x^$ \x1b[2J\n矩阵 coding:rot13"
)
OPS = """
raise SystemExit("this file must never be run")

@T.prim_func
def double(A: T.Buffer((64,), "float32"), B: T.Buffer((64,), "float32")):
    for i in range(64):
        with T.block("B"):
            v = T.axis.spatial(64, i)
            B[v] = A[v] * 2

@T.prim_func
def nothing(A: T.Buffer((1,), "float32")):
    A[0] = A[0]
"""
DOUBLE = sketchtune.parse(OPS, "double")
HALVE = sketchtune.parse(OPS.replace("* 2", "/ 2").replace('block("B")', f"block({HOSTILE!r})"), "double")


def sampled(func, target, latencies):
    sketches = sketchtune.design_space(func, target)
    for seed, latency in enumerate(latencies):
        sketch = sketches[seed % len(sketches)]
        trace = sketch.sample(seed).trace
        yield Trial(trace, latency, None, sketch.name, trace.decisions, 1.5 * latency)


def fill(path):
    with Database(path) as db:
        db.add(GMM, "cpu", sampled(GMM, "cpu", [4e-6, 1e-6, 3e-6]))  # records 1 to 3
        db.add(workloads.get("GMM", m=8), "cpu", [Trial(Trace(), 2e-6)])
        db.add(DOUBLE, "cpu", [Trial(Trace(), 1e-3), Trial(Trace(), None, "crash: [red]Bus error")])
        db.add(DOUBLE, GPU, sampled(DOUBLE, GPU, [5e-6]))  # record 7
        db.add(DOUBLE, OTHER_CPU, [Trial(Trace(), 5e-7, timing="cold")])
        hostile = [Trial(Trace(), 1e-2, sketch=HOSTILE), Trial(Trace(), None, f"{HOSTILE}: {HOSTILE}")]
        db.add(HALVE, "cpu", [*sampled(HALVE, "cpu", [6e-6]), *hostile], HOSTILE)  # records 9 to 11
