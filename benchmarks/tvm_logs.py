"""How many of MetaSchedule's records replay here and pass the check.

    python -m benchmarks.tvm_logs [--records 100] WORK_DIR...

Each work directory gives an equal share, spread evenly from its fastest record to its slowest.
"""

import argparse
import tempfile
from pathlib import Path

from sketchtune import Database, Target
from sketchtune.importers.tvm.log import Log, Reason, Unused, read_log
from sketchtune.importers.tvm.measuring import import_log


def sample(log: Log, count: int) -> Log:
    """Lines that cannot be read are all kept, so that they count as failures."""
    ranked = [(func, entry) for func, entries in log.entries.items() for entry in entries]
    count = min(count - len(log.unused), len(ranked))
    chosen = [ranked[step * len(ranked) // count] for step in range(count)]
    return Log({func: [entry for own, entry in chosen if own == func] for func, _ in chosen}, log.unused)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs="+", type=Path, metavar="WORK_DIR")
    parser.add_argument("--records", type=int, default=100)
    args = parser.parse_args()
    passed = tried = 0
    for position, folder in enumerate(args.folders):
        log = sample(read_log(folder, "cpu"), len(range(position, args.records, len(args.folders))))
        with tempfile.TemporaryDirectory() as scratch, Database(Path(scratch, "records.db")) as database:
            outcomes = list(import_log(log, database, Target()))
        # A trace that the log has twice is known the second time only if it passed the first.
        failures = [each for each in outcomes if isinstance(each, Unused) and each.reason is not Reason.KNOWN]
        print(f"{folder.name}: {len(outcomes) - len(failures)} of {len(outcomes)}", flush=True)
        for line, reason, details in failures:
            print(f"  line {line}, {reason}: {details}")
        passed, tried = passed + len(outcomes) - len(failures), tried + len(outcomes)
    print(f"{passed} of {tried} records replay and pass the check")


if __name__ == "__main__":
    main()
