"""The programs and steps that both sides of `primitives.py` run. It imports nothing of sketchtune.

In TVM's own environment it reads a case from each line, and prints TVM's program before and after the last step.
"""

import json
import os
import sys
from contextlib import suppress
from functools import reduce
from inspect import Parameter, Signature
from operator import add


def product(te, m, n, k, epilogue=None):
    a, b, r = te.placeholder((m, k), name="A"), te.placeholder((k, n), name="B"), te.reduce_axis((0, k), name="k")
    c = te.compute((m, n), lambda i, j: te.sum(a[i, r] * b[r, j], axis=r), name="C")
    if epilogue is None:
        return [a, b, c]
    bias = te.placeholder((n,), name="bias")
    return [a, b, bias, te.compute((m, n), lambda i, j: epilogue(c[i, j] + bias[j]), name="D")]


def convolution(te, n, c, o):
    a, w = te.placeholder((n, c), name="A"), te.placeholder((3, c, o), name="W")
    p = te.compute((n + 2, c), lambda x, y: te.if_then_else(te.all(x >= 1, x < n + 1), a[x - 1, y], 0.0), name="P")
    r, s = te.reduce_axis((0, 3), name="r"), te.reduce_axis((0, c), name="s")
    return [a, w, te.compute((n, o), lambda x, y: te.sum(p[x + r, s] * w[r, s, y], axis=[r, s]), name="C")]


def stencil(te, m, n, _):
    a = te.placeholder((m + 2, n), name="A")
    b = te.compute((m + 2, n), lambda i, j: a[i, j] * 2.0, name="B")
    return [a, te.compute((m, n), lambda i, j: b[i, j] + b[i + 1, j] + b[i + 2, j], name="C")]


def siblings(te, m, n, _):
    a = te.placeholder((m, n), name="A")
    b = te.compute((m, n), lambda i, j: a[i // 2, j // 4] + a[i % 3, j // 4], name="B")
    c = te.compute((m, n), lambda i, j: a[i, j] * 3.0, name="C")
    return [a, b, te.compute((m, n), lambda i, j: c[i, j] + c[m - 1 - i, j], name="D")]


def row_maxima(te, m, n, _):
    a, r = te.placeholder((m, n), name="A"), te.reduce_axis((0, n), name="k")
    top = te.compute((m,), lambda i: te.max(a[i, r], axis=r), name="M")
    return [a, te.compute((m, n), lambda i, j: a[i, j] - top[i], name="Y")]


PROGRAMS = {each.__name__: each for each in (product, convolution, stencil, siblings, row_maxima)}
PROGRAMS["bias"] = lambda te, *sizes: product(te, *sizes, lambda x: x)
PROGRAMS["relu"] = lambda te, *sizes: product(te, *sizes, lambda x: te.max(x, 0.0))


def apply(sch, step):
    """Run `[primitive, *arguments]`, and return its result. An argument may stand for a block, a loop or a map."""

    def digit(index, divisor, modulus, times):
        index = index // divisor if divisor > 1 else index
        return (index % modulus if modulus else index) * times

    def argument(data):
        match data:
            case {"block": name, "loop": position}:
                return sch.get_loops(sch.get_sblock(name))[position]
            case {"block": name}:
                return sch.get_sblock(name)
            case {"buffer": pair}:
                return tuple(pair)
            case {"map": sums, "rank": rank}:

                def index_map(*i):
                    return [reduce(add, (digit(i[axis], *rest) for axis, *rest in terms)) for terms in sums]

                # TVM counts a map's parameters.
                names = [Parameter(f"i{n}", Parameter.POSITIONAL_OR_KEYWORD) for n in range(rank)]
                index_map.__signature__ = Signature(names)
                return index_map
        return data

    return getattr(sch, step[0])(*map(argument, step[1:]))


def answer(sch, result, name):
    """The script of a schedule; or, for a primitive that leaves that as it is, what it returned."""
    if name == "sample_partitioned_tile":
        return [max(int(sch.get(factor)), 0) or None for factor in result]
    if name == "get_output_blocks":
        return [block.name_hint for block in map(sch.get, result)]
    return sch.mod["main"].script()


def main():
    from tvm import s_tir, te

    for line in sys.stdin:
        case, before = json.loads(line), None
        *opening, last = case["steps"]
        sch = s_tir.Schedule(te.create_prim_func(PROGRAMS[case["program"]](te, *case["sizes"])))
        with suppress(Exception):  # TVM refuses with errors of many classes.
            for step in opening:
                apply(sch, step)
            before = sch.mod["main"].script()
        if not os.fork():  # A primitive may crash its process, which counts as a refusal.
            try:
                print(json.dumps([before, answer(sch, apply(sch, last), last[0])]), flush=True)
                os._exit(0)
            finally:
                os._exit(1)
        if os.wait()[1]:
            print(json.dumps([before, None]), flush=True)


if __name__ == "__main__":
    main()
