"""Write a lowered program as CUDA C that needs no headers, and say how to launch it."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from sketchtune.analysis.boxes import BOX_ALIGNMENT
from sketchtune.analysis.launch import RESIDENT_BLOCKS
from sketchtune.builder.check_indices import STATUS
from sketchtune.builder.cuda import ptx
from sketchtune.builder.cuda.expressions import INT_LIMIT, TYPES, Expressions, identifier, index_type
from sketchtune.builder.cuda.kernels import (
    SHARED_ALIGNMENT,
    allocated,
    end_of_trips,
    first_trip,
    kernels_of,
    span_bytes,
    used,
    written,
)
from sketchtune.builder.cuda.launches import WORKSPACE_ALIGNMENT, Launch, TensorMap
from sketchtune.builder.cuda.live_blocks import GRID
from sketchtune.builder.cuda.plan_shared import OFFSETS, packed_bytes
from sketchtune.builder.cuda.prelude import MmaSignature, with_prelude
from sketchtune.builder.cuda.threads import THREAD
from sketchtune.builder.cuda.unroll import MAX_UNROLLED
from sketchtune.builder.workspace import byte_size, pack
from sketchtune.errors import Error
from sketchtune.ir import dtypes, ops
from sketchtune.ir.expr import Buffer, Const, Expr, Extern, Load, Op
from sketchtune.ir.index import Index, Size, Var
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.sizes import all_expressions, extent_of, is_size, size_variables
from sketchtune.ir.stmt import Block, Body, Evaluate, For, If, Stmt, Store
from sketchtune.ir.trips import trips_of, usual_trips
from sketchtune.language.func import PrimFunc
from sketchtune.schedule.variants import Variant
from sketchtune.target import Target

MAX_LOCAL_BYTES = 512 * 1024  # for a thread, on every compute capability

_MOVES = ptx.LOAD_VECTOR, ptx.STORE_VECTOR, ptx.COPY_ASYNC

Places = dict[Buffer | Size, tuple[int, int]]  # as in `Launch.arguments`


class Emitted(NamedTuple):
    source: str
    launches: tuple[Launch, ...]
    workspace_bytes: int
    alignments: tuple[int, ...]  # in bytes, that each parameter's address must have
    packed_bytes: int


def emit(variants: Sequence[Variant], whole: PrimFunc, target: Target) -> Emitted:
    """Write the program `whole` as one source, from its lowered parts: the one that prepares, and then its variants."""
    count, sizes = len(whole.buffers), size_variables(whole.original)
    texts, launches, products, workspace_bytes = list[str](), list[Launch](), list[MmaSignature](), 0
    alignments = [buffer.itemsize for buffer in whole.buffers]
    sized = (byte_size(buffer, WORKSPACE_ALIGNMENT) for buffer in variants[0].func.buffers[count:])
    *starts, packed = accumulate(sized, initial=0)
    for number, (func, ends, positions, _) in enumerate(variants):
        workspace, kernels = kernels_of(func)
        offsets = dict(zip(func.buffers[count:], starts))
        offsets |= {buffer: packed + at for buffer, at in pack(workspace, tuple(kernels), WORKSPACE_ALIGNMENT).items()}
        places: Places = {buffer: (position, 0) for position, buffer in enumerate(func.buffers[:count])}
        places |= {size: (count + position, 0) for size, position in positions.items()}
        places |= {buffer: (count + len(sizes), offset) for buffer, offset in offsets.items()}
        places[STATUS] = count + len(sizes) + 1, 0
        scalars = {flat for flat, buffer in zip(func.buffers, whole.buffers) if buffer.scalar}
        in_call = Rewrite({size: sizes[position].index for size, position in positions.items()})
        for kernel in kernels:
            arguments, size = _arguments(kernel, places), packed_bytes(kernel.attrs[OFFSETS])
            blocks = extent_of(in_call.index(kernel.attrs[GRID].blocks)) if GRID in kernel.attrs else kernel.extent
            shape = blocks, kernel.attrs[THREAD].extent, size, size * (size > target.limits.static_shared_bytes)
            maps = {expr: _tensor_map(expr, places, in_call) for expr in ptx.calls(kernel.body, ptx.TENSOR_MAP)}
            name, passed = f"{identifier(whole.name)}_kernel{len(launches)}", tuple(map(places.__getitem__, arguments))
            launches.append(Launch(name, *shape, passed, tuple(maps.values()), ends, prepares=number == 0))
            texts.append(_KernelWriter(scalars, list(maps)).text(kernel, launches[-1], arguments))
        for buffer, alignment in _wide_accesses(tuple(kernels)):
            if (position := places.get(buffer, (count,))[0]) < count:
                alignments[position] = max(alignments[position], alignment)
        products += map(_product, ptx.calls(tuple(kernels), ptx.MMA, ptx.WGMMA, ptx.WGMMA_RS))
        workspace_bytes = max(workspace_bytes, packed, packed_bytes(offsets))
    source = with_prelude("\n".join(texts), products)
    return Emitted(source, tuple(launches), workspace_bytes, tuple(alignments), packed)


def _arguments(kernel: For, places: Places) -> list[Buffer | Size]:
    """What a kernel is passed. Each takes all the sizes."""
    has_checks = any(isinstance(expr, Op) and expr.name == ops.CHECK for expr in all_expressions(kernel.body))
    needed = used(kernel.body) | ({STATUS} if has_checks else set())
    return [each for each in places if isinstance(each, Size) or each in needed]


def _product(expr: Extern) -> MmaSignature:
    c, a, b = (arg.dtype for arg in expr.args if isinstance(arg, Load))
    columns = first.const if isinstance(first := expr.args[0], Index) else None
    return MmaSignature(c, a, b, columns, expr.name == ptx.WGMMA_RS)


def _tensor_map(expr: Extern, places: Places, in_call: Rewrite) -> TensorMap:
    first, numbers = expr.args[0], [in_call.index(arg) for arg in expr.args if isinstance(arg, Index)]
    assert isinstance(first, Load)
    rank, size = len(numbers) // 3, dtypes.itemsize(first.dtype)
    parts = numbers[:rank], [stride * size for stride in numbers[rank + 1 : 2 * rank]], numbers[2 * rank :]
    shape, strides, box = (tuple(map(extent_of, part)) for part in parts)
    return TensorMap(places[first.buffer], size, shape, strides, box, box[0] * size)


def _wide_accesses(body: Body) -> Iterator[tuple[Buffer, int]]:
    """The buffers that vectors or TMA move, with the alignment in bytes that each needs."""
    for expr in ptx.calls(body, *_MOVES, ptx.TENSOR_MAP):
        match expr.args:
            case (Index() as width, Load() as target, Load() as source):
                yield from ((load.buffer, width.const * dtypes.itemsize(load.dtype)) for load in (target, source))
            case (Load() as first, *_):
                yield first.buffer, BOX_ALIGNMENT


def _changed(body: Body) -> set[Buffer]:
    targets = [move.args[1] for move in ptx.calls(body, *_MOVES)]
    targets += [arg.args[0] for tma in ptx.calls(body, ptx.TMA_STORE) for arg in tma.args if isinstance(arg, Extern)]
    return written(body) | {target.buffer for target in targets if isinstance(target, Load)}


def _is_pipelined(loop: For) -> bool:
    """Whether each trip starts by waiting for a fetch. Unrolling such a loop gains nothing."""
    return any(ptx.is_call(trips_of(loop).body[0], wait) for wait in (ptx.WAIT_FOR_COPIES, ptx.MBARRIER_WAIT))


def _has_own_trips(loop: For) -> bool:
    """Whether a loop should stop short of its extent. For a mere tail it keeps that, so that NVRTC can unroll it."""
    trips = trips_of(loop)
    is_sized = any(is_size(var) for stop in trips.stops for var in stop.vars)
    if _is_pipelined(loop) and (trips.starts or trips.stops):
        return True
    is_long = trips.before != ops.TRUE and loop.extent > MAX_UNROLLED
    return trips.is_loaded or is_sized or is_long or usual_trips(loop) < loop.extent


class _KernelWriter(Expressions):
    def __init__(self, scalars: set[Buffer], maps: list[Extern]) -> None:
        super().__init__(scalars)
        self.maps = {expr: f"map{number}" for number, expr in enumerate(maps)}

    def text(self, kernel: For, launch: Launch, arguments: list[Buffer | Size]) -> str:
        local = list(dict.fromkeys(allocated(kernel.body)))
        if (size := sum(map(span_bytes, local))) > MAX_LOCAL_BYTES:
            raise Error(
                f"a thread needs {size:,} bytes of local memory for {max(local, key=lambda b: b.shape).name}, and the "
                f'limit is {MAX_LOCAL_BYTES:,}; compute it at an inner loop, or give it the scope "global"'
            )
        changed = _changed(kernel.body)
        parameters = [self.parameter(each, each in changed) for each in arguments]
        parameters += [f"const __grid_constant__ TensorMap {name}" for name in self.maps.values()]
        resident = f", {kernel.attrs[RESIDENT_BLOCKS]}" if RESIDENT_BLOCKS in kernel.attrs else ""
        self.lines = [
            f"// {'up to ' * (GRID in kernel.attrs)}{kernel.extent} blocks of {launch.threads} threads",
            f'extern "C" __global__ void __launch_bounds__({launch.threads}{resident}) {launch.name}(',
            "    " + ",\n    ".join(parameters) + ") {",
            *self.places(kernel, [size for size in arguments if isinstance(size, Size)]),
        ]
        alignment = kernel.attrs.get(SHARED_ALIGNMENT, 16)
        if launch.dynamic_bytes:
            self.lines.append(f"  extern __shared__ __align__({alignment}) unsigned char shared[];")
        elif launch.shared_bytes:
            self.lines.append(f"  __shared__ __align__({alignment}) unsigned char shared[{launch.shared_bytes}];")
        for buffer, offset in kernel.attrs[OFFSETS].items():
            self.lines.append(f"  {self.declaration(buffer)} = ({TYPES[buffer.dtype]}*)(shared + {offset});")
        head, self.lines = self.lines, []
        self.body(kernel.body, "  ")
        return "\n".join([*head, *(f"  {table}" for table in self.tables), *self.lines, "}\n"])

    def parameter(self, given: Buffer | Size, changed: bool) -> str:
        if isinstance(given, Size):
            return f"long long {self.name(given)}given"
        if given is STATUS:
            return "int* status"
        return f"{TYPES[given.dtype]} {self.name(given)}" if given in self.scalars else self.declaration(given, changed)

    def places(self, kernel: For, sizes: list[Size]) -> Iterator[str]:
        """Yield the lines that define the sizes, the block and the thread, and that end a block without work."""
        yield from (f"  const {index_type(size.hi)} {self.name(size)} = {self.name(size)}given;" for size in sizes)
        grid = kernel.attrs.get(GRID)
        launched = grid.launched if grid else kernel.var
        yield f"  const int {self.name(launched)} = blockIdx.x, {self.name(kernel.attrs[THREAD])} = threadIdx.x;"
        if grid and launched is not kernel.var:
            yield f"  const int {self.name(kernel.var)} = {self.bare(grid.block)};"
            yield f"  if (!{self.expr(grid.guard)}) return;"

    def declaration(self, buffer: Buffer, changed: bool = False) -> str:
        kind = buffer.scope.capitalize() if buffer.scope != "global" else "Output" if changed else "Input"
        return f"{kind}<{TYPES[buffer.dtype]}, {buffer.shape[0]}> {self.name(buffer)}"

    def body(self, body: Body, indent: str) -> None:
        for stmt in body:
            self.statement(stmt, indent)

    def braced(self, head: str, body: Body, indent: str, allocs: tuple[Buffer, ...] = ()) -> None:
        self.lines += [f"{indent}{head}{{", *(f"{indent}  {self.declaration(buffer)};" for buffer in allocs)]
        self.body(body, indent + "  ")
        self.lines.append(f"{indent}}}")

    def statement(self, stmt: Stmt, indent: str) -> None:
        match stmt:
            case For(thread=str()):
                self.body(stmt.body, indent)
            case For(kind="serial") if _has_own_trips(stmt):
                self.counted(stmt, indent)
            case For():
                var = self.name(stmt.var)
                if stmt.kind == "unroll":
                    self.lines.append(f"{indent}#pragma unroll")
                elif ptx.calls(stmt.body, ptx.MBARRIER_WAIT):  # NVRTC would write out all its iterations, to no gain
                    self.lines.append(f"{indent}#pragma unroll 1")
                head = f"for ({index_type(stmt.extent)} {var} = 0; {var} < {stmt.extent}; ++{var}) "
                self.braced(head, stmt.body, indent)
            case If():
                self.braced(f"if ({self.bare(stmt.condition)}) ", stmt.body, indent)
                if stmt.orelse:
                    self.lines.pop()
                    self.braced("} else ", stmt.orelse, indent)
            case Block(definition):
                self.braced("", definition.body, indent, definition.allocs)
            case Store():
                self.lines.append(f"{indent}{self.expr(Load(stmt.buffer, stmt.indices))} = {self.bare(stmt.value)};")
            case Evaluate(Extern(name, args)):
                numbers = [arg.const for arg in args if isinstance(arg, Index)]
                constants = ", ".join(str(number) if number < INT_LIMIT else f"{number:#x}ULL" for number in numbers)
                operands = ", ".join(self.operand(arg) for arg in args if isinstance(arg, Const | Load | Op | Extern))
                self.lines.append(f"{indent}{name}{f'<{constants}>' * bool(numbers)}({operands});")

    def counted(self, loop: For, indent: str) -> None:
        """Write a loop that takes only its own trips."""
        before, _, _, condition, body = trips_of(loop)
        if before != ops.TRUE:
            self.lines.append(f"{indent}if ({self.bare(before)})")
        self.lines += [f"{indent}#pragma unroll 1"] * _is_pipelined(loop)
        var, end = self.name(loop.var), self.name(Var(f"{loop.var.name}_end", loop.extent))
        start, stop = first_trip(loop), end_of_trips(loop)  # Both are clamped, so they fit the variable's type.
        test = f"{var} < {end}" + f" && {self.expr(condition)}" * (condition != ops.TRUE)
        head = (
            f"for ({index_type(loop.extent)} {var} = {self.bare(start)}, {end} = {self.bare(stop)}; {test}; ++{var}) "
        )
        self.braced(head, body, indent)

    def operand(self, arg: Expr) -> str:
        """Spell an argument of a device operation. An element is passed as its buffer and its index."""
        if isinstance(arg, Load):
            return f"{self.name(arg.buffer)}, {self.bare(arg.indices[0])}"
        return self.maps[arg] if isinstance(arg, Extern) else self.bare(arg)
