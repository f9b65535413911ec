"""Tune attention, or products with quantised weights, on the GPU in float16, and time each beside its best rival.

Full and causal attention are timed beside the fastest back end of `scaled_dot_product_attention`, and other variants
beside compiled FlexAttention. A quantised product is timed beside PyTorch's float16 product with the same weights.
Prints a Markdown table, and fails if a result differs from the rival's.
"""

import argparse
import sys
from contextlib import suppress
from functools import partial

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import sketchtune
from benchmarks.gpu_timing import beside, device, random_tensor
from benchmarks.table import print_head, print_row
from harness import attention, quantised
from sketchtune.report.text import duration

HEADS, TOKENS = 16, 8192  # in a batch, whatever the length
PLAIN = [(name, length, dim) for name in ("causal", "full") for length, dim in ((1024, 64), (4096, 128), (8192, 128))]
VARIANTS = attention.VARIANTS | {"window": attention.window(1024)}
FLEXIBLE = "window", "distance", "soft_cap"
BACK_ENDS = SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION
SIDE, GROUP = 4096, 128  # of the quantised weights
TOLERANCE = 4e-3  # of the largest value: a few roundings to float16, on each side
HEADINGS = "Workload", "Kernel", "Rival", "Its time", "Speed / rival", "Right", "Trials"


def built_in(q, k, v, is_causal=False):
    """A call for each back end that takes these arguments."""

    def call(back_end):
        with sdpa_kernel(back_end):
            return F.scaled_dot_product_attention(q, k, v, is_causal=is_causal, enable_gqa=q.shape[1] > k.shape[1])

    calls = []
    for back_end in BACK_ENDS:
        with suppress(RuntimeError):
            call(back_end)
            calls.append(partial(call, back_end))
    return calls


def flexible(variant, q, k, v):
    def change(score, b, h, i, j):
        return variant.change(torch, score, h, i, j) if variant.change else score

    mask = create_block_mask(lambda b, h, i, j: variant.mask(i, j), None, None, q.shape[2], k.shape[2], q.device)
    return [partial(torch.compile(flex_attention, dynamic=False), q, k, v, change, mask)]


def in_float16(storage, x, words, scales):
    weights = quantised.weights(words.cpu().numpy(), scales.cpu().numpy(), x.shape[1], storage)
    weights = torch.from_numpy(weights).to(x.device)
    return [partial(torch.matmul, x, each) for each in (weights.T, weights.T.contiguous())]


def attention_rows():
    """Yield a name, a program, the rival's name, and a function from the inputs to the rival's calls."""
    for name, length, dim in PLAIN:
        func = attention.program(VARIANTS[name], length, heads=HEADS, batch=TOKENS // length, dim=dim)
        yield f"{name}, length {length}, heads of {dim}", func, "SDPA", partial(built_in, is_causal=name == "causal")
    for name in FLEXIBLE:
        func = attention.program(VARIANTS[name], 4096, heads=HEADS, batch=TOKENS // 4096)
        yield f"{name}, length 4096, heads of 64", func, "FlexAttention", partial(flexible, VARIANTS[name])
    func = attention.program(VARIANTS["full"], 1, 8192, heads=32, group=4, dim=128)
    yield "one query, 8192 keys, 32 heads in groups of 4", func, "SDPA", built_in


def quantised_rows():
    for storage, rows in ("int4", 1), ("int4_in_words", 1), ("int8", 1), ("int4", 16):
        func = quantised.program(rows, SIDE, SIDE, storage, group=GROUP)
        yield f"{storage}, {rows} by {SIDE} by {SIDE}", func, "float16", partial(in_float16, storage)


def main():
    kinds = {"attention": attention_rows, "quantised": quantised_rows}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=kinds)
    parser.add_argument("--time-limit", type=float, default=10, help="seconds of tuning for each")
    parser.add_argument("--db", help="a file to keep the records in; by default they are not kept")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    settings = {"target": device(options.seed), "database": options.db, "seed": options.seed, "progress": False}
    print_head(HEADINGS)
    failures = []
    for name, func, rival, calls_for in kinds[options.kind]():
        try:
            result = sketchtune.tune(func, time_limit=options.time_limit, **settings)
        except sketchtune.Error as error:
            failures.append(f"{name}: {error}")
            continue
        *inputs, output = arrays = list(map(random_tensor, func.params))
        calls = calls_for(*inputs)
        result.kernel(*arrays)
        expected = calls[0]().float()
        is_right = bool((output.float() - expected).abs().max() <= TOLERANCE * expected.abs().max())
        ours, *theirs = beside(result, arrays, calls)
        times = duration(ours), rival, duration(min(theirs)), f"{min(theirs) / ours:.2f}"
        print_row([name, *times, "yes" if is_right else "NO", result.trials])
        failures += [f"{name}: the result differs from the rival's"] * (not is_right)
    sys.exit("\n".join(failures) or 0)


if __name__ == "__main__":
    main()
