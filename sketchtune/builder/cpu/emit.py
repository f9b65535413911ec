"""A lowered program as an LLVM module with two entries, each an `int (void **args, void *packed, void *workspace)`.

`sketchtune_prepare` fills `packed` from the constant arguments, and `sketchtune_run` does the rest. Each returns 0, or
the number of a check on an index that failed. After the parameters' addresses, `args` holds the value of each size.

The body of a parallel loop becomes a task, which `sketchtune_parallel` calls with a share of the iterations. Nothing
that a user named appears in the text.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from itertools import accumulate

from sketchtune.builder.check_indices import STATUS
from sketchtune.builder.cpu import size, stealing, toolchain
from sketchtune.builder.cpu.arithmetic import apply, conjunction, negation
from sketchtune.builder.cpu.code import Code, Value, constant, type_of
from sketchtune.builder.cpu.expressions import ALWAYS, Expressions
from sketchtune.builder.cpu.group_transposes import OVER_COLUMNS
from sketchtune.builder.cpu.keep_in_registers import REGISTER
from sketchtune.builder.cpu.memory import advance, any_lane
from sketchtune.builder.cpu.prefetch import PREFETCH
from sketchtune.builder.cpu.screen_steps import SCREENED, screen_of
from sketchtune.builder.workspace import byte_size, pack
from sketchtune.ir import ops
from sketchtune.ir.annotations import UNLIKELY
from sketchtune.ir.expr import Buffer, Expr
from sketchtune.ir.index import MEMORY, ZERO, Index, Size, Var
from sketchtune.ir.sizes import is_size
from sketchtune.ir.stmt import Block, Body, For, If, Store, loops_in
from sketchtune.ir.trips import entry_conditions, pinned_value, trips_of, without
from sketchtune.language.func import PrimFunc
from sketchtune.schedule.variants import Variant
from sketchtune.target import Target
from sketchtune.target.abi import PARALLEL, PREPARE, RUN

_ARGUMENTS = "ptr %args, ptr %packed, ptr %workspace"

# A buffer of up to twice the largest register file goes on the stack, where LLVM may turn it into registers. The
# limit for a function is a quarter of the smallest stack that a thread gets (128 KiB, with musl).
STACK_BUFFER_BYTES = 4096
STACK_BYTES = 32768


@dataclass
class _Module:
    target: Target
    declarations: dict[str, None] = field(default_factory=dict)
    functions: list[str] = field(default_factory=list)


def emit(prepare: PrimFunc, variants: Sequence[Variant], parameters: int, target: Target) -> tuple[str, int, int]:
    """Return the module's text and the sizes of packed data and workspace. Buffers after `parameters` are packed."""
    module = _Module(target)
    *offsets, packed_bytes = accumulate(map(byte_size, prepare.buffers[parameters:]), initial=0)

    def define(signature: str, func: PrimFunc, sizes: Mapping[Size, int]) -> int:
        positions: dict[Var | Buffer, int] = {buffer: position for position, buffer in enumerate(func.buffers)}
        positions |= {size: parameters + position for size, position in sizes.items()}
        entry = _Function(module, positions.__getitem__)
        for buffer, offset in zip(func.buffers[parameters:], offsets):
            entry.exprs.values[buffer] = entry.code.on_entry("ptr", f"getelementptr i8, ptr %packed, i64 {offset}")
        status = entry.exprs.values[STATUS] = entry.code.on_entry("ptr", "alloca i32")
        entry.code.line(f"store i32 0, {status}")
        entry.body(func.root.body, ALWAYS)
        result = entry.code.here("int32", 1, f"load i32, {status}")
        module.functions.append(entry.code.text(f"{signature}({_ARGUMENTS})", result))
        return entry.peak

    peaks = [define(f"i32 @{PREPARE}", prepare, {})]
    for number, (func, _, sizes, _) in enumerate(variants):
        peaks.append(define(f"internal i32 @variant{number}" if len(variants) > 1 else f"i32 @{RUN}", func, sizes))
    module.functions += [_dispatcher(variants, parameters)] if len(variants) > 1 else []
    attributes = f"attributes #0 = {{ nounwind {toolchain.attributes(target)} }}\n"
    return "\n\n".join([*module.functions, "\n".join(module.declarations), attributes]), packed_bytes, max(peaks)


def _dispatcher(variants: Sequence[Variant], parameters: int) -> str:
    """Write the entry that calls the first variant whose upper ends hold the call's sizes."""
    code, chosen = Code({}, False, False), Value(f"@variant{len(variants) - 1}", "ptr")
    slots = [f"getelementptr i64, ptr %args, i64 {parameters + at}" for at in range(len(variants[-1].ends))]
    sizes = [code.on_entry("index", f"load i64, {code.on_entry('ptr', slot)}") for slot in slots]
    for number, variant in reversed(list(enumerate(variants[:-1]))):
        fits = [code.binary("icmp sle", size, constant(end, "index")) for size, end in zip(sizes, variant.ends)]
        chosen = code.select(reduce(partial(conjunction, code), fits), Value(f"@variant{number}", "ptr"), chosen)
    return code.text(f"i32 @{RUN}({_ARGUMENTS})", code.here("int32", 1, f"call i32 {chosen.name}({_ARGUMENTS})"))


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
                    is_costly = MEMORY in ops.variables(stmt.condition) and loops_in(stmt.body)
                    then = partial(self._if_any_lane if is_costly else self.body, stmt.body)
                    is_rare = any(isinstance(inner, For) and UNLIKELY in inner.attrs for inner in stmt.body)
                    self._branch(stmt.condition, mask, then, stmt.orelse, is_rare)
                case Block():
                    self._scope(stmt, mask)
                case For(kind="parallel"):
                    self._branch(trips_of(stmt).before, mask, partial(self._parallel, stmt))
                case For(kind="vectorized" | "unroll"):
                    self._written_out(stmt, mask)
                case For():
                    self._serial(stmt, mask)

    def _branch(
        self, test: Expr, mask: Value, then: Callable[[Value], None], orelse: Body = (), is_rare: bool = False
    ) -> None:
        """Emit both sides of a condition. `then` emits the first, given its mask."""
        code = self.code
        condition = self.exprs.value(test, mask)
        if condition.known is not None or condition.lanes > 1:
            then(conjunction(code, mask, condition))
            if orelse:
                self.body(orelse, conjunction(code, mask, negation(code, condition)))
            return
        with code.nested() as first:
            then(mask)
        with code.nested(is_seldom=True) as second:
            self.body(orelse, mask)
        code.branch(self._defined(condition, test), first, second, is_rare=is_rare)

    def _if_any_lane(self, body: Body, mask: Value) -> None:
        """Emit a body that is skipped when all its lanes are masked off."""
        if mask.lanes == 1 or mask.known is not None:
            self.body(body, mask)
            return
        with self.code.nested() as lines:
            self.body(body, mask)
        self.code.branch(self.code.freeze(any_lane(self.code, mask)), lines, [])

    def _defined(self, value: Value, expr: Expr) -> Value:
        """Make a value fit to branch on: it may come from an element that was never written."""
        return self.code.freeze(value) if value.known is None and MEMORY in ops.variables(expr) else value

    def _limited(self, limit: Value, name: str, bounds: Sequence[Index], mask: Value) -> Value:
        """Emit the "min" or the "max" of a limit and some bounds."""
        for bound in bounds:
            value = self._defined(self.exprs.value(bound, mask), bound)
            if limit.known is None or value.known is None:
                limit = apply(self.code, name, limit, value)
            else:
                limit = constant((min if name == "min" else max)(limit.known, value.known), "index")
        return limit

    def loop(self, loop: For, start: Value, end: Value, mask: Value) -> None:
        """Emit the trips that a loop takes between `start` and `end`."""
        self._branch(trips_of(loop).before, mask, partial(self._trips, loop, start, end))

    def _trips(self, loop: For, start: Value, end: Value, mask: Value) -> None:
        if mask.known is not None and not mask.known:
            return
        _, starts, stops, condition, body = trips_of(loop)
        first = self._limited(start, "max", starts, mask)
        last = self._limited(end, "min", stops, mask)
        if in_lanes := first.lanes > 1 or last.lanes > 1:
            # Each lane has trips of its own. The loop goes on until no lane has any left, and the body tests them.
            first, last, condition = start, end, trips_of(loop).goes_on(loop.var)
        if first.known is None or last.known is None or first.known < last.known:
            with self.code.loop(first, last) as counter:
                self.exprs.values[loop.var] = counter
                if condition != ops.TRUE:
                    running = conjunction(self.code, mask, self._defined(self.exprs.value(condition, mask), condition))
                    self.code.leave_unless(any_lane(self.code, running), counter)
                    mask = running if running.lanes > 1 else mask
                for buffer, offset in loop.attrs.get(PREFETCH, ()):
                    self._prefetch(buffer, offset)
                self.body(loop.body if in_lanes else body, mask)

    def _serial(self, loop: For, mask: Value) -> None:
        value = pinned_value(loop)
        if value and (only := self._defined(self.exprs.value(value, mask), value)).lanes == 1:
            self.exprs.values[loop.var] = only
            with self.code.nested() as lines:  # What is remembered about the variable must not outlive this value.
                self.body(without([entry_conditions(loop.body)[0]], loop.body), mask)
            self.code.scopes[-1].lines += lines
        elif SCREENED in loop.attrs and (screen := screen_of(loop)):
            self._screened(loop, screen, mask)
        else:
            self.loop(loop, constant(0, "index"), constant(loop.extent, "index"), mask)

    def _screened(self, loop: For, screen: Expr, mask: Value) -> None:
        """Emit a loop that is skipped unless the condition holds for one of its steps, tested as a vector."""
        self.exprs.fixed[loop.var] = range(loop.extent)
        with self.code.nested() as test:
            acts = self.code.freeze(any_lane(self.code, self.exprs.value(screen, mask)))
        del self.exprs.fixed[loop.var]
        self.code.scopes[-1].lines += test
        with self.code.nested() as steps:
            self.loop(loop, constant(0, "index"), constant(loop.extent, "index"), mask)
        self.code.branch(acts, steps, [])

    def _prefetch(self, buffer: Buffer, offset: Index) -> None:
        """Prefetch a line into L2, for reading. A prefetch never faults, so it may lie past the buffer's end."""
        distance = self.exprs.total(self.exprs.sum(offset, ALWAYS), "index")
        pointer = advance(self.code, "uint8", self.exprs.lookup(buffer), distance)
        self.code.line(self.code.call("void", "llvm.prefetch.p0", pointer, *(constant(n, "int32") for n in (0, 2, 1))))

    def _written_out(self, loop: For, mask: Value) -> None:
        trips = trips_of(loop)
        start, end = max([0, *self._constants(trips.starts)]), min([loop.extent, *self._constants(trips.stops)])
        width = size.lanes(loop, self.target) if loop.kind == "vectorized" else 1
        column = self.exprs.column
        self.exprs.column = loop.var if OVER_COLUMNS in loop.attrs else column
        for first in range(start // width * width, end, width):
            if lanes := range(max(first, start), min(first + width, end)):
                self.exprs.fixed[loop.var] = lanes
                self.body(loop.body, mask)
        self.exprs.fixed.pop(loop.var, None)
        self.exprs.column = column

    def _constants(self, bounds: Sequence[Index]) -> list[int]:
        """Return those bounds that are constants in this copy of the unrolled loops."""
        known = [self.exprs.sum(bound, ALWAYS) for bound in bounds if bound.vars <= self.exprs.fixed.keys()]
        return [each.offsets[0] for each in known if len(each.offsets) == 1 and not each.terms]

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
                    # The padding after a scalar is left out, since LLVM would keep that part of it in memory.
                    cleared = buffer.nbytes if buffer.shape == (1,) else nbytes
                    args = self.stack[block, buffer], constant(0, "uint8"), constant(cleared, "index")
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

    def _parallel(self, loop: For, mask: Value) -> None:
        if not mask.known:
            return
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
        stops, threads = trips_of(loop).stops, size.threads(loop, self.target)
        iterations = self._limited(constant(loop.extent, "index"), "min", stops, ALWAYS)
        call, iterations = Value(name, "ptr"), self._limited(iterations, "max", [ZERO], ALWAYS)
        if threads > 1 and (
            size.work((loop,), self.target) >= threads * stealing.LONG_SHARE or stealing.is_uneven(loop)
        ):
            self.module.declarations[stealing.SOURCE] = None
            args = stealing.job_for(self.code, call, args, iterations, threads)
            call, iterations = stealing.STEAL, (used := constant(threads, "index"))
        elif counts := [stop for stop in stops if stop.vars and all(map(is_size, stop.vars))]:
            share = size.least_share(loop, self.target)
            threads = max(min(self.target.cores, loop.extent // share), 1)
            used = self._limited(constant(threads, "index"), "min", [count // share for count in counts], ALWAYS)
            used = self._limited(used, "max", [Index(1)], ALWAYS)
        else:
            used = constant(threads, "index")
        self.peak = max(self.peak, self.top + threads * task.peak)
        numbers = constant(task.peak, "index"), iterations, used
        self.code.line(self.code.call("void", PARALLEL, call, args, self._workspace(self.top), *numbers))
        for buffer in captured:
            if isinstance(buffer, Buffer):
                self.exprs.forget(buffer)
