"""Put fences and waits around `wgmma`, which runs asynchronously and reads shared memory through the async proxy.

Each run of `wgmma` instructions is committed as one group, and waited for at its end. TMA uses the async proxy too, so
in a kernel with either, threads fence their writes to shared memory before every barrier.
"""

from dataclasses import replace

from sketchtune.builder.cuda import ptx
from sketchtune.builder.cuda.edits import flat_map, kernel_pass, map_children
from sketchtune.ir.expr import Extern, Load
from sketchtune.ir.index import ZERO
from sketchtune.ir.stmt import Body, For, Stmt, walk
from sketchtune.target import Target


@kernel_pass
def fence_wgmma(kernel: For, target: Target) -> For:
    def visit(stmt: Stmt) -> Body:
        if not (sums := accumulator_of(stmt)):
            return map_children(stmt, visit)
        ready = [ptx.call(ptx.WGMMA_OPERAND, a) for a in _operands(ptx.calls((stmt,), ptx.WGMMA_RS), -2)]
        wait = ptx.call(ptx.WGMMA_WAIT, ZERO, sums)
        return *ready, ptx.call(ptx.WGMMA_FENCE, sums), stmt, ptx.call(ptx.WGMMA_COMMIT), wait

    return replace(kernel, body=flat_map(kernel.body, visit))


@kernel_pass
def fence_async_proxy(kernel: For, target: Target) -> For:
    def visit(stmt: Stmt) -> Body:
        return (ptx.call(ptx.PROXY_FENCE), stmt) if ptx.is_call(stmt, ptx.BARRIER) else map_children(stmt, visit)

    is_needed = ptx.calls(kernel.body, ptx.WGMMA, ptx.WGMMA_RS, ptx.TMA_STORE)
    return replace(kernel, body=flat_map(kernel.body, visit)) if is_needed else kernel


def accumulator_of(run: Stmt) -> Load | None:
    """The accumulator's first element, if `run` holds nothing but loops and `wgmma` instructions into one buffer."""
    if not all(isinstance(s, For) or ptx.is_call(s, ptx.WGMMA) or ptx.is_call(s, ptx.WGMMA_RS) for s in walk((run,))):
        return None
    sums = _operands(ptx.calls((run,), ptx.WGMMA, ptx.WGMMA_RS), -3)
    return sums[0] if len(sums) == 1 else None


def _operands(instructions: list[Extern], position: int) -> list[Load]:
    """The first element of each buffer that these instructions have as their C (-3) or their A (-2)."""
    buffers = dict.fromkeys(arg.buffer for each in instructions if isinstance(arg := each.args[position], Load))
    return [Load(buffer, (ZERO,) * len(buffer.shape)) for buffer in buffers]
