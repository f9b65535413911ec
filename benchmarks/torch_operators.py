"""Run the samples of PyTorch's OpInfos through `torch.compile`, and compare each with eager mode.

A sample is claimed if the importer has a translation or a decomposition for each operator that it uses. Prints how
many samples agree, and fails if one does not. With `--keep`, a run goes on where the last one ended.
"""

import argparse
import json
import random
import sys
from collections import Counter
from itertools import islice
from pathlib import Path

import torch

from benchmarks.table import print_head, print_row
from harness.torch_cases import Unscheduled, check, is_claimed, op_infos, samples_of

OURS, SHARED, WRONG = "agree, with nothing left to PyTorch", "agree, with some or all left to PyTorch", "differ"


def outcomes(name, info, dtype, database, options):
    samples, counts = samples_of(info, dtype, options.gradients), Counter()
    random.Random(options.seed).shuffle(samples)
    for sample in islice((sample for sample in samples if is_claimed(info, sample)), options.samples):
        try:
            plans = check(info, sample, database)
            counts[OURS if plans and not any(plan.left for plan in plans) else SHARED] += 1
        except Exception as error:
            print(f"{name}, {dtype}, {sample.summary()}: {' '.join(repr(error).split())[:300]}", flush=True)
            counts[WRONG] += 1
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="some OpInfos; by default all")
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16", "int64", "bool"])
    parser.add_argument("--samples", type=int, help="at most so many of each OpInfo and dtype; by default all")
    parser.add_argument("--gradients", action="store_true", help="compare the gradients too")
    parser.add_argument("--guessed", action="store_true", help="use guessed schedules, at a second a kernel, not none")
    parser.add_argument("--keep", type=Path, metavar="FILE", help="add the outcomes to this file, and skip those in it")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    infos, database = op_infos(), None if options.guessed else Unscheduled()
    kept = options.keep.read_text().splitlines() if options.keep and options.keep.exists() else []
    found = {(dtype, name): Counter(counts) for dtype, name, counts in map(json.loads, kept)}
    for dtype in options.dtypes:
        for name in options.names or infos:
            if (dtype, name) not in found:
                found[dtype, name] = counts = outcomes(name, infos[name], getattr(torch, dtype), database, options)
                if options.keep:
                    with options.keep.open("a") as file:
                        print(json.dumps([dtype, name, counts]), file=file)

    print_head(["dtype", "OpInfos claimed", f"Samples that {OURS}", SHARED, WRONG])
    for dtype in options.dtypes:
        claimed = [counts for (own, _), counts in found.items() if own == dtype and counts]
        print_row([dtype, len(claimed), *(sum(counts[row] for counts in claimed) for row in (OURS, SHARED, WRONG))])
    if wrong := sorted({name for (_, name), counts in found.items() if counts[WRONG]}):
        sys.exit(f"failed: {', '.join(wrong)}")


if __name__ == "__main__":
    main()
