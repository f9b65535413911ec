"""Quantised products beside the memory's bandwidth, and int8 models beside ONNX Runtime on the same files."""

import argparse
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import onnxruntime

import sketchtune
from benchmarks.hub import QUANTISED, fetch
from benchmarks.peak import bandwidth_timer
from benchmarks.table import print_head, print_row
from benchmarks.timing import in_turns, median_times
from harness.dequantised import Product

WEIGHT_BYTES = 1 << 28  # of a product's levels: many times any cache
DEPTH, BLOCK = 4096, 32
CHECKED = slice(None, None, 997)  # the columns that are compared with NumPy's
SAMPLES = 8  # inputs on which a model's outputs are compared
FURTHER = 1.1  # than ONNX Runtime's distance from the float32 model, at which ours counts as wrong
PRODUCTS = {
    "4 bits, by float32": ("float32", 4, BLOCK, False),
    "4 bits with zero points, by float32": ("float32", 4, BLOCK, True),
    "4 bits, by int8 in blocks": ("int8", 4, BLOCK, False),
    "8 bits in blocks, by float32": ("float32", 8, BLOCK, False),
    "8 bits in blocks, by int8 in blocks": ("int8", 8, BLOCK, False),
    "8 bits by row, by uint8": ("uint8", 8, DEPTH, False),
}


def compare_product(name, options):
    """Print the row of a matrix-vector product, and return whether its result was right."""
    activations, bits, block, has_zero_points = PRODUCTS[name]
    product = Product(1, WEIGHT_BYTES * 8 // bits // DEPTH, DEPTH, activations, bits, block, has_zero_points)
    varying, weights = product.operands(np.random.default_rng(0), 1)
    kernel = sketchtune.compile(product.program(), database=None).bind(**weights)
    expected, magnitude = product.expected(varying | weights, CHECKED)
    is_right = (abs(kernel(**varying)[:, CHECKED] - expected) <= 1e-6 * magnitude).all()
    size, result = sum(array.nbytes for array in weights.values()), np.empty((1, product.n), "float32")
    timers = {"ours": lambda: kernel.time(*varying.values(), result, repeats=5) / 5 / size}
    times = in_turns(timers | {"memory": bandwidth_timer(kernel.target, size)}, options.rounds, pause=0.02)
    rates = (f"{1e-9 / seconds:.1f}" for seconds in times.values())
    print_row([name, size >> 20, *rates, f"{times['memory'] / times['ours']:.2f}"])
    return is_right


def session(path, cores):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = cores
    loaded = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda inputs: loaded.run(None, inputs)[0]


def compare_model(name, folder, options):
    """Print the row of a model, and return whether its outputs are as near the float32 model's as the rival's are."""
    rng, cores, path = np.random.default_rng(0), sketchtune.Target("cpu").cores, fetch(name, folder)
    samples = [QUANTISED[name].inputs(rng) for _ in range(SAMPLES)]
    model = sketchtune.from_onnx(path, shapes={key: array.shape for key, array in samples[0].items()})
    database = Path(options.keep or folder) / f"{name}.db" if options.keep or options.time_limit else None
    if options.time_limit:
        model.tune(time_limit=options.time_limit, database=database, progress=False)
    run = model.compile(database=database)
    sides = {"ours": lambda inputs: next(iter(run(inputs).values())), "rival": session(path, cores)}
    exact = np.array(list(map(session(fetch(name.partition("_int8")[0], folder), cores), samples)))
    errors = [np.linalg.norm([*map(side, samples)] - exact) / np.linalg.norm(exact) for side in sides.values()]
    times = median_times({side: lambda call=call: call(samples[0]) for side, call in sides.items()}, options.rounds)
    latencies = (f"{seconds * 1e3:.2f}" for seconds in times.values())
    print_row([name, *latencies, f"{times['rival'] / times['ours']:.2f}", *(f"{error:.4f}" for error in errors)])
    return errors[0] <= FURTHER * errors[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of products, {', '.join(QUANTISED)}; by default all")
    parser.add_argument("--time-limit", type=float, default=0, help="seconds of tuning for each model")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep a database of each model here, and add to it")
    parser.add_argument("--models", type=Path, metavar="FOLDER", help="keep the ONNX files here, and reuse them")
    parser.add_argument("--rounds", type=int, default=9, help="turns that each side gets")
    options = parser.parse_args()
    if unknown := set(names := options.names or ["products", *QUANTISED]) - {"products", *QUANTISED}:
        parser.error(f"unknown name {min(unknown)}")
    warnings.filterwarnings("ignore", ".*no working record")
    target, are_right = sketchtune.Target("cpu"), {}
    print(f"{target.model}, {target.arch}, {target.cores} cores; ONNX Runtime {onnxruntime.__version__}.\n")
    if "products" in names:
        print_head(["Weights and activations", "MiB", "GB/s", "Memory, GB/s", "Share"])
        are_right |= {name: compare_product(name, options) for name in PRODUCTS}
        print()
    print_head(["Model", "Ours, ms", "ONNX Runtime, ms", "Speed", "Our error", "Its error"])
    with tempfile.TemporaryDirectory() as temporary:
        models = [name for name in names if name in QUANTISED]
        are_right |= {name: compare_model(name, options.models or temporary, options) for name in models}
    if wrong := [name for name, is_right in are_right.items() if not is_right]:
        sys.exit(f"failed: {', '.join(wrong)}")


if __name__ == "__main__":
    main()
