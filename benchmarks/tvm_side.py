"""TVM MetaSchedule's half of the comparisons. Runs in TVM's own environment, and imports nothing of sketchtune.

    tvm_side.py tune FOLDER NAME...    256 trials for each workload that FOLDER does not hold yet
    tvm_side.py time FOLDER NAME       for each line read, print the seconds per call of the best kernel

Tuning takes minutes a workload, so FOLDER keeps TVM's databases, and `progress.json` beside each.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

TRIALS = 256
POLL = 0.25  # seconds between looks at the database, which grows once a batch
FAILED = 1e9  # TVM records at least this many seconds for a candidate that did not run
# Our name for a workload, and the entry of TVM's table that has the same sizes.
WORKLOADS = {"GMM1024": ("GMM", 3)}
WORKLOADS |= {name: (name, 0) for name in ("C2D", "DEP", "TBG", "SFM", "GRP", "C1D", "T2D", "NRM")}


def spare_the_gpu_intrinsics():
    """Put the package of intrinsics in place unexecuted: parsing them all outlasts a build worker's time limit."""
    import importlib.util
    import sys

    spec = importlib.util.find_spec("tvm.s_tir.tensor_intrin")
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    importlib.import_module(spec.name + ".x86")


def problem(name):
    """The program and the target, with every core in use: by default TVM takes half of them."""
    cores = len(os.sched_getaffinity(0))
    os.environ["TVM_NUM_THREADS"] = str(cores)
    import tvm
    from tvm.s_tir.meta_schedule.testing.te_workload import create_te_workload

    spare_the_gpu_intrinsics()
    processor = tvm.target.codegen.llvm_get_system_cpu()
    target = tvm.target.Target({"kind": "llvm", "mcpu": processor, "num-cores": cores})
    return create_te_workload(*WORKLOADS[name]), target


def search(folder, name):
    func, target = problem(name)
    from tvm.s_tir import meta_schedule

    builder = meta_schedule.builder.LocalBuilder(initializer=spare_the_gpu_intrinsics)
    meta_schedule.tune_tir(func, target, str(folder / name), TRIALS, builder=builder, seed=0)


def latencies(records):
    """What each finished line of a database measured, in order."""
    lines = records.read_text().split("\n")[:-1] if records.exists() else []
    return [sum(runs) / len(runs) for _, (_, runs, *_) in map(json.loads, lines)]


def tune(folder, *names):
    """Search in a fresh process, so that start-up counts, and note from outside when each batch arrives."""
    for name in names or WORKLOADS:
        progress = folder / name / "progress.json"
        records = progress.with_name("database_tuning_record.json")
        if progress.exists():
            continue
        records.unlink(missing_ok=True)
        start, points, seen = time.monotonic(), [], 0
        with subprocess.Popen([sys.executable, __file__, "search", folder, name], stdout=subprocess.DEVNULL) as run:
            running = True
            while running:
                time.sleep(POLL)
                running = run.poll() is None
                if records.exists() and (size := records.stat().st_size) > seen and (found := latencies(records)):
                    seen = size
                    points.append((time.monotonic() - start, min(found)))
        if run.returncode:
            sys.exit(f"TVM failed on {name}")
        found = latencies(records)
        summary = {"wall": time.monotonic() - start, "trials": len(found), "failed": sum(t >= FAILED for t in found)}
        progress.write_text(json.dumps(summary | {"points": points}))
        print(name, summary, flush=True)


def serve_times(folder, name):
    """Each line read is a number of calls to time in TVM's native loop. The first line printed lists the shapes."""
    func, target = problem(name)
    import numpy as np
    import tvm
    from tvm.s_tir import meta_schedule

    database = meta_schedule.database.JSONDatabase(work_dir=str(folder / name), allow_missing=False)
    module = tvm.compile(meta_schedule.tir_integration.compile_tir(database, func, target).mod, target).jit()
    shapes = [list(map(int, info.shape)) for info in meta_schedule.arg_info.ArgInfo.from_prim_func(func)]
    rng = np.random.default_rng(0)
    arrays = [tvm.runtime.tensor(rng.standard_normal(shape, np.float32)) for shape in shapes]
    print(json.dumps(shapes), flush=True)
    for line in sys.stdin:
        print(module.time_evaluator("main", tvm.cpu(), number=int(line), repeat=1)(*arrays).mean, flush=True)


if __name__ == "__main__":
    command, folder, *names = sys.argv[1:]
    {"tune": tune, "search": search, "time": serve_times}[command](Path(folder), *names)
