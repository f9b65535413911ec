"""Stop tuning as soon as the kernel is fast enough."""

import sketchtune

GOAL = 1e-3  # seconds


def until_fast_enough(progress):
    """Called after each batch, once that is in the database. Returning False ends the run."""
    print(f"{progress.trials} trials after {progress.elapsed:.1f} s")
    return progress.latency is None or progress.latency > GOAL


func = sketchtune.workloads.get("GMM", m=64, n=64, k=64)
result = sketchtune.tune(func, trials=1000, callback=until_fast_enough, database=None, progress=False)

assert result.trials < 1000
print(f"stopped at {result.latency * 1e6:.1f} us")
