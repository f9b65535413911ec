"""Tune whole models in float16 on the GPU, and time them beside `torch.compile`. The weights are random.

Both sides replay a CUDA graph, and are timed from Python until the device has finished. Prints a Markdown table, and
fails if a result differs from that of the model in float32.
"""

import argparse
import copy
import sys
import tempfile
from pathlib import Path

import torch
import transformers as T

import sketchtune
from benchmarks.gpu_timing import device
from benchmarks.table import print_head, print_row
from benchmarks.timing import median_times
from sketchtune.report.text import duration

BATCH, TOKENS, PIXELS = 8, 128, 224
TOLERANCE = 2e-2  # of the largest value, for roundings to float16 in every layer
HEADINGS = "Model", "Tuned", "torch.compile", "Speed / torch.compile", "Largest difference", "torch.compile's"


class FirstOutput(torch.nn.Sequential):
    def forward(self, *inputs):
        return self[0](*inputs)[0]


def minilm(layers=6):
    sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_attention_heads": 12, "num_hidden_layers": layers}
    tokens = torch.randint(1000, (BATCH, TOKENS))
    return T.BertModel(T.BertConfig(**sizes)), (tokens, torch.ones_like(tokens))


def resnet():
    return T.ResNetModel(T.ResNetConfig()), (torch.randn(BATCH, 3, PIXELS, PIXELS),)


MODELS = {"minilm": minilm, "resnet-50": resnet}


def in_float16(module, inputs):
    return copy.deepcopy(module).half(), tuple(x.half() if x.is_floating_point() else x for x in inputs)


@torch.no_grad()
def compare(name, settings, seconds):
    """Print one model's row, and return whether its result is right."""
    inner, inputs = MODELS[name]()
    expected = (module := FirstOutput(inner).eval())(*inputs).cuda()
    module, inputs = in_float16(module, inputs)
    model = sketchtune.from_torch(module, inputs)
    model.tune(time_limit=seconds, progress=False, **settings)
    run, inputs = model.compile(**settings), [x.cuda() for x in inputs]
    rival = torch.compile(module.cuda().to(memory_format=torch.channels_last), mode="max-autotune")

    def ours():
        (output,) = run(dict(zip(model.inputs, inputs))).values()
        return torch.from_dlpack(output)

    def theirs():
        output = rival(*inputs)
        torch.cuda.synchronize()
        return output

    errors = [((side().float() - expected).abs().max() / expected.abs().max()).item() for side in (ours, theirs)]
    own, other = median_times({"ours": ours, "theirs": theirs}).values()
    print_row([name, duration(own), duration(other), f"{other / own:.2f}", *(f"{error:.1e}" for error in errors)])
    return errors[0] <= TOLERANCE


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(MODELS)}; by default both")
    parser.add_argument("--time-limit", type=float, default=90, help="seconds of tuning for each")
    parser.add_argument("--db", help="a file to keep the records in; by default they are not kept")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in MODELS]:
        parser.error(f"unknown model {unknown[0]}")
    with tempfile.TemporaryDirectory() as folder:
        settings = {"target": device(seed=0), "database": options.db or Path(folder, "tuning.db")}
        print_head(HEADINGS)
        wrong = [name for name in options.names or MODELS if not compare(name, settings, options.time_limit)]
    sys.exit(f"failed: {', '.join(wrong)}" if wrong else 0)


if __name__ == "__main__":
    main()
