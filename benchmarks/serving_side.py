"""One side of benchmarks.serving, in a new process that imports no more than a user's script would.

    python serving_side.py MODEL THREADS INPUTS.npz [CALLS]

A model whose name ends in .onnx runs in ONNX Runtime, and any other is loaded by sketchtune. Lines of JSON are printed:
one at the first result, and one when all is done. With CALLS, the inputs are then cut to that many random shapes.
"""

import json
import sys

import numpy as np


def loaded(path, threads):
    if path.endswith(".onnx"):
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        return lambda inputs: session.run(None, inputs)
    import sketchtune

    run = sketchtune.load(path)
    return lambda inputs: list(run(inputs).values())


def memory():
    """MiB at the peak, now, and now without the pages of files, which other processes can share."""
    with open("/proc/self/status") as status:
        fields = dict(line.split(":", 1) for line in status)
    return [int(fields[name].split()[0]) / 1024 for name in ("VmHWM", "VmRSS", "RssAnon")]


def main(path, threads, inputs, calls=0):
    run, inputs = loaded(path, int(threads)), dict(np.load(inputs))
    outputs = run(inputs)
    print(json.dumps(memory()), flush=True)
    sample = outputs[0].ravel()[:: outputs[0].size // 100].tolist()
    del outputs
    trail, rng = [memory()], np.random.default_rng(0)
    most = np.array(next(iter(inputs.values())).shape)
    for call in range(1, int(calls) + 1):
        cut = tuple(map(slice, np.round(most ** rng.random(len(most))).astype(int)))  # log-uniform, as requests are
        run({name: np.ascontiguousarray(array[cut]) for name, array in inputs.items()})
        if call in (int(calls) // 10, int(calls)):
            trail.append(memory())
    print(json.dumps({"sample": sample, "trail": trail}))


if __name__ == "__main__":
    main(*sys.argv[1:])
