"""Rank candidates with a cost model of your own. The search still makes, checks and times them."""

import math
import statistics
from collections import defaultdict

import numpy as np

import sketchtune


class MeanByDecision:
    """A candidate is expected to be as fast as the measured ones that share its decisions."""

    def __init__(self):
        self.log_times = defaultdict(list)
        self.seen = 0

    def update(self, schedules, latencies):
        """Called with each measured batch. A latency is in seconds, or None if the candidate failed."""
        for schedule, latency in zip(schedules, latencies):
            self.seen += 1
            for choice in choices(schedule):
                self.log_times[choice].append(math.log(latency or 1.0))

    def predict(self, schedules):
        """One number for each schedule; the lower, the sooner it is measured."""
        known = [[t for choice in choices(schedule) for t in self.log_times[choice]] for schedule in schedules]
        return [math.exp(statistics.fmean(times)) if times else 1e-9 for times in known]


def choices(schedule):
    return [(site, str(decision)) for site, decision in enumerate(schedule.trace.decisions)]


model = MeanByDecision()
func = sketchtune.workloads.get("GMM", m=64, n=64, k=64)
result = sketchtune.tune(func, trials=16, cost_model=model, database=None)

a, b = (np.ones(param.shape, "float32") for param in func.params[:2])
np.testing.assert_array_equal(result.kernel(a, b), a @ b)
print(f"the model saw {model.seen} of {result.trials} trials; the best takes {result.latency * 1e6:.1f} us")
