"""Time single ONNX operators that are no plain formulas, as untuned or briefly tuned models, beside ONNX Runtime."""

import argparse
import os
import re
import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import sketchtune
from benchmarks.table import print_head, print_row
from benchmarks.timing import median_times

RNG = np.random.default_rng(0)


def normal(*shape, scale=1.0):
    return RNG.standard_normal(shape, np.float32) * np.float32(scale)


def recurrent(node, gates, steps, batch, units, directions=1):
    weights = {name: normal(directions, gates * units, units, scale=units**-0.5) for name in "wr"}
    biases = {"b": normal(directions, 2 * gates * units)}
    return f"y = {node} (x, w, r, b)", {"x": normal(steps, batch, units)}, weights | biases


def top(rows, length, k):
    return "y, z = TopK (x, k)", {"x": normal(rows, length)}, {"k": np.int64([k])}


# For each: the node, its inputs and its constants.
CASES = {
    "`LSTM`, 100 steps of 1 x 256": lambda: recurrent("LSTM <hidden_size = 256>", 4, 100, 1, 256),
    "`LSTM`, 50 steps of 16 x 256, both ways": lambda: recurrent(
        'LSTM <hidden_size = 256, direction = "bidirectional">', 4, 50, 16, 256, 2
    ),
    "`GRU`, 100 steps of 4 x 256": lambda: recurrent(
        "GRU <hidden_size = 256, linear_before_reset = 1>", 3, 100, 4, 256
    ),
    "`TopK`, 50 of 1 x 49,152": lambda: top(1, 49152, 50),
    "`TopK`, 300 of 4 x 24,000": lambda: top(4, 24000, 300),
    "`TopK`, 2 of 4,096 x 64": lambda: top(4096, 64, 2),
    "`ScatterElements`, adding 50,000 rows of 64": lambda: (
        'y = ScatterElements <reduction = "add"> (x, i, u)',
        {"x": normal(5000, 64), "i": RNG.integers(5000, size=(50000, 1)).repeat(64, 1), "u": normal(50000, 64)},
        {},
    ),
    "`ScatterND`, 512 of 4,096 rows of 768": lambda: (
        "y = ScatterND (x, i, u)",
        {"x": normal(4096, 768), "i": RNG.permutation(4096)[:512, None], "u": normal(512, 768)},
        {},
    ),
    "`GridSample`, 32 x 128 x 128": lambda: (
        "y = GridSample (x, grid)",
        {"x": normal(1, 32, 128, 128), "grid": normal(1, 128, 128, 2, scale=0.5)},
        {},
    ),
    "Cubic `Resize`, 3 x 256 x 256 to 512 x 512": lambda: (
        'y = Resize <mode = "cubic"> (x, , scales)',
        {"x": normal(1, 3, 256, 256)},
        {"scales": np.float32([1, 1, 2, 2])},
    ),
    "Antialiased `Resize`, 3 x 720 x 1,280 to 224 x 224": lambda: (
        'y = Resize <mode = "linear", antialias = 1> (x, , , sizes)',
        {"x": normal(1, 3, 720, 1280)},
        {"sizes": np.int64([1, 3, 224, 224])},
    ),
    "`MaxPool` with indices, 64 x 112 x 112": lambda: (
        "y, z = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (x)",
        {"x": normal(1, 64, 112, 112)},
        {},
    ),
    "`OneHot`, 1,024 x 1,000": lambda: (
        "y = OneHot (x, depth, values)",
        {"x": RNG.integers(1000, size=1024)},
        {"depth": np.int64(1000), "values": np.float32([0, 1])},
    ),
}


def save(path, text, inputs, constants):
    helper, node = onnx.helper, onnx.parser.parse_node(text)
    graph = helper.make_graph(
        [node],
        "g",
        [
            helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for n, x in inputs.items()
        ],
        [onnx.ValueInfoProto(name=name) for name in node.output],
        [onnx.numpy_helper.from_array(np.asarray(array), name) for name, array in constants.items()],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10), path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="only the cases whose name matches this")
    parser.add_argument("--seconds", type=float, default=0, help="of tuning for each")
    options, settings = parser.parse_args(), onnxruntime.SessionOptions()
    settings.intra_op_num_threads = len(os.sched_getaffinity(0))
    print_head(["Operator", "Ours, ms", f"ONNX Runtime {onnxruntime.__version__}, ms", "Speed-up"])
    for name in filter(re.compile(options.pattern).search, CASES):
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
            text, inputs, constants = CASES[name]()
            save(path := Path(folder) / "model.onnx", text, inputs, constants)
            model, database = sketchtune.from_onnx(path), Path(folder) / "records.db"
            if options.seconds:
                model.tune(time_limit=options.seconds, database=database)
            ours = partial(model.compile(database=database if options.seconds else None), inputs)
            theirs = partial(onnxruntime.InferenceSession(path, settings).run, None, inputs)
        for found, wanted in zip(ours().values(), theirs(), strict=True):
            np.testing.assert_allclose(found, wanted, atol=1e-3, strict=True)
        times = median_times({"ours": ours, "theirs": theirs}, rounds=5)
        print_row([name, *(f"{time * 1e3:.3g}" for time in times.values()), f"{times['theirs'] / times['ours']:.2f}"])


if __name__ == "__main__":
    main()
