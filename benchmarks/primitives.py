"""Schedule primitives beside TVM's: does each accept the same steps, and make the same loops?

Each case is a small program, up to two other steps, and then the primitive with random arguments. Two results are the
same if they have the same tree of loop extents, with stores to the same buffers in the same places. Where they are not,
TVM's program is run by our evaluator. Ours is always run, and a wrong result ends the comparison.
"""

import argparse
import ast
import json
import re
import subprocess
from collections import Counter
from contextlib import suppress
from math import prod
from random import Random

import numpy as np

import sketchtune
from benchmarks import primitives_side
from benchmarks.primitives_side import PROGRAMS, answer, apply
from benchmarks.table import print_head, print_row
from sketchtune import Error, Schedule, ScheduleError, te
from sketchtune.analysis.access import own_accesses, reads
from sketchtune.analysis.dependence import used_vars
from sketchtune.ir.stmt import definitions

OPENINGS = "split", "reorder", "compute_at", "reverse_compute_at"
# The programs and the opening steps under which a primitive has something to do. With None, any will do.
SETTINGS = {
    "reindex": None,
    "reindex_cache_read": None,
    "reindex_cache_write": None,
    "cache_inplace": (["product", "convolution"], ["split", "decompose_reduction"]),
    "cache_index": (["siblings", "convolution"], None),
    "read_at": None,
    "write_at": None,
    "transform_block_layout": None,
    "reorder_block_iter_var": None,
    "pad_einsum": None,
    "decompose_padding": (["convolution"], None),
    "loop_partition": None,
    "merge": (["siblings", "bias", "row_maxima"], None),
    "rolling_buffer": (["stencil", "convolution"], ["split", "compute_at"]),
    "fuse_reduction_epilogue": (["bias", "relu"], None),
    "sample_partitioned_tile": None,
    "get_output_blocks": None,
}
OUTCOMES = "Same", "Both refuse", "Only we accept", "TVM's is wrong", "Only TVM accepts", "Other loops"


def index_map(extents, rank, rng):
    """Permute some axes, and split one or fuse two. An index is a list of [axis, divisor, modulus, factor]."""
    sums = [[[axis, 1, 0, 1]] for axis in extents]
    axis, *others = rng.sample(list(extents), min(len(extents), 2))
    if (how := rng.random()) < 0.6:
        sums.remove([[axis, 1, 0, 1]])
        if how < 0.3 and others:
            sums[sums.index([[others[0], 1, 0, 1]])].insert(0, [axis, 1, 0, extents[others[0]]])
        else:
            sums += [[[axis, (base := rng.choice([2, 4])), 0, 1]], [[axis, 1, base, 1]]]
    return {"map": rng.sample(sums, len(sums)), "rank": rank}


def arguments(name, sch, rng):
    """Draw arguments for a primitive, as `primitives_side.apply` takes them."""

    def loops_of(own):
        return [{"block": own.name, "loop": position} for position in range(len(sch.get_loops(own.name)))]

    blocks = definitions(sch.func.root.body)
    first = name in ("cache_index", "decompose_padding", "rolling_buffer", "fuse_reduction_epilogue", "compute_at")
    own = rng.choice([each for each in blocks if each.init] or blocks if name == "decompose_reduction" else blocks)
    own = blocks[0] if first else blocks[-1] if name == "cache_inplace" else own
    block, loops, other = {"block": own.name}, loops_of(own), rng.choice([b for b in blocks if b is not own] or blocks)
    loop, read = rng.choice(loops), rng.randrange(max(len(reads(own)), 1))
    extents = {position: axis.var.extent for position, axis in enumerate(own.axes)}
    match name:
        case "split":
            return loop, [None, rng.choice([2, 3, 4])]
        case "reorder":
            return rng.sample(loops, min(len(loops), 2))
        case "compute_at" | "reverse_compute_at":
            return block, rng.choice(loops_of(other))
        case "decompose_reduction" | "decompose_padding":
            return block, rng.choice([loops[0], loop])
        case "reindex":
            return block, {"buffer": rng.choice([["read", read], ["write", 0]])}
        case "reindex_cache_read" | "reindex_cache_write":
            is_read = name.endswith("read")
            found = [a for a in own_accesses(own) if (a.buffer is reads(own)[read] if is_read else a.write)]
            used = {n: extent for n, extent in extents.items() if own.axes[n].var in used_vars(found[0])}
            return block, read * is_read, "shared", index_map(used, len(extents), rng)
        case "cache_inplace":
            return block, 0, "local"
        case "cache_index":
            return block, "global", rng.choice([0, 0, 2])
        case "read_at" | "write_at":
            return loop, block, read * (name == "read_at"), "shared"
        case "transform_block_layout":
            return block, index_map(extents, len(extents), rng)
        case "reorder_block_iter_var":
            return block, rng.sample(list(extents), len(extents))
        case "pad_einsum":
            return block, [rng.choice([1, 4, 5, 16]) for _ in extents]
        case "loop_partition":
            return loop, rng.choice([[1], [2, 1], [None, 2], [1, None, 2]])
        case "merge":
            pair = [loop, loops_of(other)[min(loop["loop"], len(loops_of(other)) - 1)]]
            return pair if blocks.index(own) < blocks.index(other) or rng.random() < 0.2 else pair[::-1]
        case "rolling_buffer":
            return block, 0
        case "fuse_reduction_epilogue":
            return block, {"block": other.name}
        case "sample_partitioned_tile":
            return loop, 3, rng.randrange(3), rng.choice([1, 2, 4])
    return ({"block": "root"},)


def outline(script):
    """The tree of a script's loop extents, with the names of the buffers that are stored to. Blocks are left out."""

    def of(body):
        found = []
        for node in body:
            match node:
                case ast.For(iter=ast.Call(func, args)):
                    numbers = [int(re.findall(r"-?\d+", ast.unparse(arg))[-1]) for arg in args]
                    is_range = ast.unparse(func) != "T.grid" and len(numbers) == 2
                    inner = of(node.body)
                    for extent in reversed([numbers[1] - numbers[0]] if is_range else numbers):
                        inner = [(extent, inner)]
                    found += inner
                case ast.With() | ast.If() | ast.FunctionDef() if "T.init()" not in ast.unparse(node).splitlines()[0]:
                    found += of(node.body)
                case ast.Assign([ast.Subscript(ast.Name(name))]):
                    found.append(name)
        return found

    return of(ast.parse(script).body)


def computes_alike(func, original):
    rng = np.random.default_rng(0)
    expected = [rng.integers(-4, 3, param.shape).astype(param.dtype) for param in original.params]
    actual = [array.copy() for array in expected]
    sketchtune.evaluate(original, *expected)
    sketchtune.evaluate(func, *actual)
    return all(map(np.array_equal, actual, expected))


def is_right(script, original):
    """Whether TVM's program computes the original's result, without leaving a buffer or using an undefined variable."""
    try:  # TVM gives its tables of indices the strides of one dimension, whatever their rank.
        return computes_alike(sketchtune.parse(script.replace(", strides=(1,)", "")), original)
    except Error:
        return False


def compare(name, rng, ask):
    """Draw a case, and return it with its outcome; that is None if the two sides differ before the primitive."""
    programs, opening = SETTINGS[name] or (None, None)
    case = {"program": rng.choice(programs or list(PROGRAMS)), "sizes": rng.choices([4, 6, 8, 9, 12], k=3), "steps": []}
    sch = Schedule(te.create_prim_func(PROGRAMS[case["program"]](te, *case["sizes"])))
    for each in opening or rng.choices(OPENINGS, k=rng.choice([0, 0, 1, 2])):
        with suppress(ScheduleError):
            apply(sch, step := [each, *arguments(each, sch, rng)])
            case["steps"].append(step)
    case["steps"].append(step := [name, *arguments(name, sch, rng)])
    before, theirs = ask(case)
    if before is None or outline(before) != outline(sch.func.script()):
        return case, None
    if name == "sample_partitioned_tile" and theirs and None not in theirs:
        step = [*step, theirs]  # TVM's draw must be a decision that we allow.
    try:
        ours = answer(sch, apply(sch, step), name)
    except ScheduleError:
        ours = None
    assert computes_alike(sch.func, sch.original), case
    if theirs is None:
        return case, "Both refuse" if ours is None else "Only we accept"
    if not isinstance(theirs, str):  # In TVM's factors, None stands for the whole extent.
        return case, "Same" if ours == [each or prod(ours or ()) for each in theirs] else "Other loops"
    if ours is not None and outline(ours) == outline(theirs):
        return case, "Same"
    if not is_right(theirs, sch.original):
        return case, "TVM's is wrong"
    return case, "Only TVM accepts" if ours is None else "Other loops"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="the Python of an environment that has TVM")
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(SETTINGS)}")
    parser.add_argument("--cases", type=int, default=100, help="for each primitive")
    parser.add_argument("--show", choices=OUTCOMES, action="append", default=[], help="print the cases that end so")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in SETTINGS]:
        parser.error(f"unknown primitive {unknown[0]}; the known ones are {', '.join(SETTINGS)}")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([options.python, "-P", primitives_side.__file__], **pipes) as tvm:

        def ask(case):
            print(json.dumps(case), file=tvm.stdin, flush=True)
            return json.loads(tvm.stdout.readline())

        print_head(["Primitive", *OUTCOMES])
        for name in options.names or SETTINGS:
            tally, rng = Counter(), Random(name)
            while tally.total() < options.cases:
                case, outcome = compare(name, rng, ask)
                tally.update([outcome] if outcome else [])
                if outcome in options.show:
                    print(outcome, json.dumps(case))
            print_row([f"`{name}`", *(tally[outcome] for outcome in OUTCOMES)])


if __name__ == "__main__":
    main()
