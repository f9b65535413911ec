"""One side of `benchmarks.starting`: it compiles a model, and then times it whenever it reads a line.

It runs as a script, beside whichever checkout of sketchtune is on its path, so it imports no other benchmark.
"""

import statistics
import sys
import time
import timeit
import warnings

RUNS = 7  # in a turn; their median ignores the first, which finds the caches cold


def main(model, inputs_file, outputs_file):
    start = time.perf_counter()
    import numpy as np

    import sketchtune

    inputs = dict(np.load(inputs_file))
    with warnings.catch_warnings(action="ignore"):
        shapes = {name: array.shape for name, array in inputs.items()}
        run = sketchtune.from_onnx(model, shapes=shapes).compile(database=None)
    seconds = time.perf_counter() - start
    np.savez(outputs_file, *run(inputs).values())
    print(seconds, flush=True)
    for _ in sys.stdin:
        print(statistics.median(timeit.repeat(lambda: run(inputs), number=1, repeat=RUNS)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
