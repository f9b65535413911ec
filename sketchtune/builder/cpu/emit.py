"""A lowered program as an LLVM module with two entries, each an `int (void **args, void *packed, void *workspace)`.

`sketchtune_prepare` fills `packed` from the constant arguments, and `sketchtune_run` does the rest. Each returns 0, or
the number of a check on an index that failed.

The body of a parallel loop becomes a task, which `sketchtune_parallel` calls with a share of the iterations. Nothing
that a user named appears in the text.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate

from sketchtune.analysis.constants import Phases
from sketchtune.builder.check_indices import STATUS
from sketchtune.builder.cpu import size, toolchain
from sketchtune.builder.cpu.arithmetic import apply, conjunction, negation
from sketchtune.builder.cpu.code import Code, Value, constant, type_of
from sketchtune.builder.cpu.expressions import ALWAYS, Expressions
from sketchtune.builder.cpu.group_transposes import OVER_COLUMNS
from sketchtune.builder.cpu.keep_in_registers import REGISTER
from sketchtune.builder.cpu.memory import advance
from sketchtune.builder.cpu.prefetch import PREFETCH
from sketchtune.builder.tree import branch, guarded, slack
from sketchtune.builder.workspace import byte_size, pack
from sketchtune.ir import ops
from sketchtune.ir.expr import Buffer
from sketchtune.ir.index import MEMORY, Index, Var
from sketchtune.ir.stmt import Block, Body, For, If, Store
from sketchtune.language.func import PrimFunc
from sketchtune.target import Target

PREPARE = "sketchtune_prepare"
RUN = "sketchtune_run"
PARALLEL = "sketchtune_parallel"

# A buffer of up to twice the largest register file goes on the stack, where LLVM may turn it into registers. The
# limit for a function is a quarter of the smallest stack that a thread gets (128 KiB, with musl).
STACK_BUFFER_BYTES = 4096
STACK_BYTES = 32768

# A thread is worth starting for this much work, in the units of size.py: about the microsecond that handing over costs.
WORK_PER_THREAD = 8192


@dataclass
class _Module:
    target: Target
    declarations: dict[str, None] = field(default_factory=dict)
    functions: list[str] = field(default_factory=list)


def emit(lowered: Phases[PrimFunc], parameters: int, target: Target) -> tuple[str, int, int]:
    """Return the module's text and the sizes of packed data and workspace. Buffers after `parameters` are packed."""
    module, peak = _Module(target), 0
    *offsets, packed_bytes = accumulate(map(byte_size, lowered.run.buffers[parameters:]), initial=0)
    for name, func in zip((PREPARE, RUN), lowered):
        positions: dict[Var | Buffer, int] = {buffer: position for position, buffer in enumerate(func.buffers)}
        entry = _Function(module, positions.__getitem__)
        for buffer, offset in zip(func.buffers[parameters:], offsets):
            entry.exprs.values[buffer] = entry.code.on_entry("ptr", f"getelementptr i8, ptr %packed, i64 {offset}")
        status = entry.exprs.values[STATUS] = entry.code.on_entry("ptr", "alloca i32")
        entry.code.line(f"store i32 0, {status}")
        entry.body(func.root.body, ALWAYS)
        result = entry.code.here("int32", 1, f"load i32, {status}")
        module.functions.append(entry.code.text(f"i32 @{name}(ptr %args, ptr %packed, ptr %workspace)", result))
        peak = max(peak, entry.peak)
    attributes = f"attributes #0 = {{ nounwind {toolchain.attributes(target)} }}\n"
    return "\n\n".join([*module.functions, "\n".join(module.declarations), attributes]), packed_bytes, peak


class _Function:
    """Emits one entry or parallel task. `position` gives the slot of a buffer or an outer variable in its `%args`."""

    def __init__(self, module: _Module, position: Callable[[Var | Buffer], int]) -> None:
        self.module = module
        self.target = module.target
        self.code = Code(module.declarations, self.target.arch != "x86-64-v2", self.target.arch == "x86-64-v4")
        self.exprs = Expressions(self.code, lambda key: self._argument(position(key), key), module.target)
        self.stack: dict[tuple[Block, Buffer], Value] = {}
        self.stack_bytes = 0
        self.top = 0  # the bytes of workspace that are in use at this point of the program
        self.peak = 0

    def _argument(self, position: int, key: Var | Buffer) -> Value:
        slot = self.code.on_entry("ptr", f"getelementptr i64, ptr %args, i64 {position}")
        dtype = "index" if isinstance(key, Var) else "ptr"
        return self.code.on_entry(dtype, f"load {type_of(dtype)}, {slot}")

    def body(self, body: Body, mask: Value) -> None:
        if mask.known is not None and not mask.known:
            return
        for stmt in body:
            match stmt:
                case Store():
                    self.exprs.store(stmt, mask)
                case If():
                    self._branch(stmt, mask)
                case Block():
                    self._scope(stmt, mask)
                case For(kind="parallel"):
                    self._parallel(stmt)
                case For(kind="vectorized" | "unroll"):
                    self._written_out(stmt, mask)
                case For():
                    self.loop(stmt, constant(0, "index"), constant(stmt.extent, "index"), mask)

    def _branch(self, stmt: If, mask: Value) -> None:
        code = self.code
        condition = self.exprs.value(stmt.condition, mask)
        if condition.known is not None or condition.lanes > 1:
            self.body(stmt.body, conjunction(code, mask, condition))
            if stmt.orelse:
                self.body(stmt.orelse, conjunction(code, mask, negation(code, condition)))
            return
        if MEMORY in ops.variables(stmt.condition):
            condition = code.freeze(condition)  # it may come from an element that was never written
        with code.nested() as then:
            self.body(stmt.body, mask)
        with code.nested() as otherwise:
            self.body(stmt.orelse, mask)
        code.branch(condition, then, otherwise)

    def _narrowed(self, loop: For, start: Value, end: Value, constant_only: bool) -> tuple[Value, Value, Body]:
        """Fold the guard around a loop's body into its bounds. Return those, and the body without the folded tests."""
        conditions, body = guarded(loop.body)
        limits, kept = [start, end], []
        for condition in conditions:
            if bound := _bound(slack(condition), loop.var):
                is_end, index = bound
                known = self.exprs.sum(index, ALWAYS)
                if len(known.offsets) == 1 and all(value.lanes == 1 and not constant_only for value, _ in known.terms):
                    old, new = limits[is_end], self.exprs.total(known, "index")
                    if old.known is None or new.known is None:
                        limits[is_end] = apply(self.code, "min" if is_end else "max", old, new)
                    else:
                        limits[is_end] = constant((min if is_end else max)(old.known, new.known), "index")
                    continue
            kept.append(condition)
        return limits[0], limits[1], loop.body if len(kept) == len(conditions) else branch(kept, body)

    def loop(self, loop: For, start: Value, end: Value, mask: Value) -> None:
        start, end, body = self._narrowed(loop, start, end, constant_only=False)
        if start.known is None or end.known is None or start.known < end.known:
            with self.code.loop(start, end) as counter:
                self.exprs.values[loop.var] = counter
                for buffer, offset in loop.attrs.get(PREFETCH, ()):
                    self._prefetch(buffer, offset)
                self.body(body, mask)

    def _prefetch(self, buffer: Buffer, offset: Index) -> None:
        """Prefetch a line into L2, for reading. A prefetch never faults, so it may lie past the buffer's end."""
        distance = self.exprs.total(self.exprs.sum(offset, ALWAYS), "index")
        pointer = advance(self.code, "uint8", self.exprs.lookup(buffer), distance)
        self.code.line(self.code.call("void", "llvm.prefetch.p0", pointer, *(constant(n, "int32") for n in (0, 2, 1))))

    def _written_out(self, loop: For, mask: Value) -> None:
        start, end, body = self._narrowed(
            loop, constant(0, "index"), constant(loop.extent, "index"), constant_only=True
        )
        assert isinstance(start.known, int) and isinstance(end.known, int)
        width = size.lanes(loop, self.target) if loop.kind == "vectorized" else 1
        column = self.exprs.column
        self.exprs.column = loop.var if OVER_COLUMNS in loop.attrs else column
        for first in range(start.known // width * width, end.known, width):
            if lanes := range(max(first, start.known), min(first + width, end.known)):
                self.exprs.fixed[loop.var] = lanes
                self.body(body, mask)
        self.exprs.fixed.pop(loop.var, None)
        self.exprs.column = column

    def _scope(self, block: Block, mask: Value) -> None:
        top, large = self.top, []
        for buffer in block.definition.allocs:
            nbytes = byte_size(buffer)
            fits = nbytes <= STACK_BUFFER_BYTES and self.stack_bytes + nbytes <= STACK_BYTES
            if (block, buffer) not in self.stack and (fits or buffer.scope == REGISTER):
                self.stack[block, buffer] = self.code.on_entry("ptr", f"alloca [{nbytes} x i8], align 64")
                self.stack_bytes += nbytes * (buffer.scope != REGISTER)
            if (block, buffer) in self.stack:
                self.exprs.values[buffer] = self.stack[block, buffer]
                if buffer.scope == REGISTER:
                    # Without this, a tile that is filled under a guard would stay live from one use to the next.
                    args = self.stack[block, buffer], constant(0, "uint8"), constant(nbytes, "index")
                    self.code.line(self.code.call("void", "llvm.memset.p0.i64", *args, constant(False, "bool")))
            else:
                large.append(buffer)
        for buffer, offset in pack(large, block.definition.body).items():
            self.exprs.values[buffer] = self._workspace(top + offset)
            self.top = max(self.top, top + offset + byte_size(buffer))
        self.peak = max(self.peak, self.top)
        self.body(block.definition.body, mask)
        self.top = top

    def _workspace(self, offset: int) -> Value:
        return advance(self.code, "uint8", Value("%workspace", "ptr"), constant(offset, "index"))

    def _parallel(self, loop: For) -> None:
        captured: dict[Var | Buffer, int] = {}
        task = _Function(self.module, lambda key: captured.setdefault(key, len(captured)))
        task.loop(loop, Value("%start", "index"), Value("%end", "index"), ALWAYS)
        name = f"@task{len(self.module.functions)}"
        self.module.functions.append(
            task.code.text(f"internal void {name}(ptr %args, ptr %workspace, i64 %start, i64 %end)")
        )

        args = self.code.on_entry("ptr", f"alloca [{len(captured)} x i64]")
        for key, position in captured.items():
            slot = advance(self.code, "index", args, constant(position, "index"))
            self.code.line(f"store {self.exprs.lookup(key)}, {slot}")
        threads = max(min(self.target.cores, loop.extent, size.work((loop,), self.target) // WORK_PER_THREAD), 1)
        self.peak = max(self.peak, self.top + threads * task.peak)
        numbers = [constant(number, "index") for number in (task.peak, loop.extent, threads)]
        self.code.line(self.code.call("void", PARALLEL, Value(name, "ptr"), args, self._workspace(self.top), *numbers))
        for buffer in captured:
            if isinstance(buffer, Buffer):
                self.exprs.forget(buffer)


def _bound(slack: Index | None, var: Var) -> tuple[bool, Index] | None:
    """Solve `slack >= 0` for `var`. Return whether the bound is an end, and the bound; None if there is none."""
    if slack is None or not (step := slack.coefficient(var)) or var in (rest := slack - var.index * step).vars:
        return None
    return (True, rest // -step + 1) if step < 0 else (False, -(rest // step))
