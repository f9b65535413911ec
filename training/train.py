"""Train the cost model that ships with the package, on what `training.gather` has measured on a CPU.

    python -m training.train FOLDER [--judge]
    python -m training.train DATABASE --cuda [--judge]

The second form trains a GPU's, on a database's records, such as those that `make gpu-list` keeps.
With `--judge` nothing is saved: a fifth of the programs are held out, and the model's picks among them are printed.
"""

import argparse
import gzip
from collections import defaultdict

import numpy as np

from sketchtune import Database
from sketchtune.cost_model.features import extract, extract_all
from sketchtune.cost_model.model import PRETRAINED, Sample, fit, total_seconds
from training.gather import load

# The best of a few on held-out programs. More or deeper trees gain little, and slow each prediction.
ROUNDS = 900
PARAMETERS = {
    "max_depth": 6,
    "eta": 0.05,
    "lambda": 3,
    "min_child_weight": 8,
    "colsample_bytree": 0.25,
    "subsample": 0.8,
}
ANCHORING = 0.03  # enough for predictions to be times, and not only an order
FOLDS = 5
TOP = 5


def samples_of(measured):
    features = extract_all(measured.nests, measured.target)
    return [Sample(own, time, measured.seed) for own, time in zip(features, measured.latencies) if np.isfinite(time)]


def recorded(path):
    """The samples of each workload on each GPU. Times that were taken in different ways are not compared."""
    programs = defaultdict(list)
    with Database(path) as db:
        for record in db.scan(failed=False):
            if record.target.kind == "cuda":
                source = record.workload.key, record.target.key, record.timing
                programs[source].append(Sample(extract(record.schedule.func, record.target), record.latency, source))
    return list(programs.values())


def train(programs):
    return fit([sample for samples in programs for sample in samples], PARAMETERS, ROUNDS, anchoring=ANCHORING)[0]


def picks(latencies, predicted):
    """The speed of the first pick, and of the best of the first few, over that of the best of all."""
    ranked = np.array(latencies)[np.argsort(predicted, kind="stable")]
    return ranked.min() / ranked[0], ranked.min() / ranked[:TOP].min()


def judge(programs, corrections):
    features = [([sample.features for sample in own], [sample.latency for sample in own]) for own in programs]
    return np.mean([picks(times, total_seconds(own, corrections)) for own, times in features], axis=0)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", help="a folder of measurements, or with --cuda a database")
    parser.add_argument("--cuda", action="store_true")
    parser.add_argument("--judge", action="store_true")
    args = parser.parse_args(argv)
    programs = recorded(args.source) if args.cuda else list(filter(None, map(samples_of, load(args.source))))
    if len(programs) < 1 + args.judge:
        parser.error(f"{args.source} has the times of {len(programs)} programs, which is too few")
    print(f"{sum(map(len, programs)):,} candidates of {len(programs)} programs")
    if args.judge:
        held_out, trees = programs[::FOLDS], train([own for number, own in enumerate(programs) if number % FOLDS])
        for name, corrections in (("The estimate", []), ("With the trees", [trees])):
            first, few = judge(held_out, corrections)
            print(f"{name}: the first pick has {first:.3f} of the best's speed, and the best of {TOP} has {few:.3f}")
    else:
        file = PRETRAINED["cuda" if args.cuda else "cpu"]
        file.write_bytes(gzip.compress(train(programs).to_bytes(), mtime=0))
        print(f"{file}: {file.stat().st_size:,} bytes")


if __name__ == "__main__":
    main()
