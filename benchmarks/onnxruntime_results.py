"""Compare fused and recurrent operators with ONNX Runtime, and keep its results for the tests."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from benchmarks.table import print_head, print_row
from harness.onnx_cases import fused
from harness.onnxruntime_cases import CASES


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--save", type=Path, help="where to, such as tests/importers/onnx/onnxruntime.npz")
    options, kept = parser.parse_args(), {}
    print_head([f"onnxruntime {onnxruntime.__version__}", "Largest difference"])
    with tempfile.TemporaryDirectory() as folder:
        for name, case in CASES.items():
            onnx.save(case.model(), path := Path(folder) / "model.onnx")
            found = fused(path, case.arrays())
            wanted = dict(zip(found, onnxruntime.InferenceSession(path).run(None, case.arrays()), strict=True))
            kept |= {f"{name}: {output}": array for output, array in wanted.items()}
            print_row([name, f"{max(np.abs(found[output] - wanted[output]).max() for output in found):.1e}"])
    if options.save:
        np.savez_compressed(options.save, **kept)


if __name__ == "__main__":
    main()
