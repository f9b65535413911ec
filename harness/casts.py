"""Built-in workloads whose result is cast to another type, which a kernel has to fuse."""

from dataclasses import replace

from sketchtune import te
from sketchtune.cli.spelling import defined
from sketchtune.ir.rewrite import Rewrite


def spelt(spelling):
    """The program of a workload as on the command line, after which `,result=float16` may stand."""
    plain, _, dtype = spelling.partition(",result=")
    return with_cast(defined(plain), dtype) if dtype else defined(plain)


def with_cast(func, dtype):
    *inputs, sums = func.buffers
    source = te.placeholder(sums.shape, sums.dtype)
    cast = te.create_prim_func([source, te.compute(sums.shape, lambda *i: source[i].astype(dtype), "result")])
    body = func.root.body + Rewrite(buffers={cast.buffers[0]: sums}).body(cast.root.body)
    root = replace(func.root, body=body, allocs=(*func.root.allocs, sums))
    return replace(func, buffers=(*inputs, cast.buffers[1]), root=root)
