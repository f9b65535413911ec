"""What a trial costs the coordinator of a cluster, and so how many workers it can feed.

    python -m benchmarks.cluster [--trials N] [--builders N] [WORKLOAD ...]

The scheduler and one worker run on this machine. The coordinator's cost is its processor time, in all of its threads,
from the end of the first batch on: searching, learning, records and Dask. A worker's is the time that passes.
"""

import argparse
import time
from unittest.mock import patch

import psutil
from distributed import Client

import sketchtune
from benchmarks.cases import CASES
from benchmarks.table import print_head, print_row
from harness import clusters
from sketchtune.runner.opening import open_runner


def costs(func, client, scheduler, trials, builders):
    """Seconds per trial: of the coordinator, of the scheduler, and of a worker that has the machine to itself."""
    marks = []

    def mark(progress):
        marks.append((progress.trials, time.process_time(), sum(scheduler.cpu_times()[:2])))

    # A coordinator that waits makes more candidates than it must. One that has all the workers it can feed never waits.
    with sketchtune.Database(None) as db, patch("sketchtune.tuner.search.MOST_WORK", 0):
        sketchtune.tune(
            func, trials=trials, cluster=client, workers=builders, database=db, seed=0, progress=False, callback=mark
        )
        records, best = db.records(func), db.best(func, "cpu").latency
    done, coordinating, scheduling = (last - first for first, last in zip(marks[0], marks[-1]))

    # Above, the worker shared its cores with the search, so the last candidates are measured again without it.
    traces = [record.trace for record in sorted(records, key=lambda record: record.id)[-33:]]
    with open_runner(func, "cpu", cluster=client) as runner:
        list(runner.measure(traces[:1]))
        start = time.monotonic()
        list(runner.measure(traces[1:], best=best))
        working = (time.monotonic() - start) / len(traces[1:])
    return coordinating / done, scheduling / done, working


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=["GMM", "C2D", "GMM1024"], metavar="WORKLOAD")
    parser.add_argument("--trials", type=int, default=256)
    parser.add_argument("--builders", type=int, default=16, help="a batch is as large as for so many cores of workers")
    args = parser.parse_args()
    with (
        clusters.scheduler() as (address, process),
        clusters.worker(address),
        Client(address, set_as_default=False) as client,
    ):
        client.wait_for_workers(1, timeout=60)
        print(f"The worker is {sketchtune.Target('cpu').key}.\n")
        print_head(["Workload", "Coordinator, ms", "Scheduler, ms", "Worker, ms", "Workers fed"])
        for name in args.names:
            coordinator, scheduler, worker = costs(
                CASES[name].func, client, psutil.Process(process.pid), args.trials, args.builders
            )
            times = (f"{seconds * 1e3:.1f}" for seconds in (coordinator, scheduler, worker))
            print_row([name, *times, f"{worker / coordinator:.1f}"])


if __name__ == "__main__":
    main()
