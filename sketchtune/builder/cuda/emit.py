"""Write a lowered program as CUDA C that needs no headers, and say how to launch it."""

from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

from sketchtune.analysis.boxes import BOX_ALIGNMENT
from sketchtune.builder.check_indices import STATUS
from sketchtune.builder.cuda import ptx
from sketchtune.builder.cuda.expressions import INT_LIMIT, TYPES, Expressions, identifier, index_type
from sketchtune.builder.cuda.kernels import SHARED_ALIGNMENT, allocated, kernels_of, span_bytes, used, written
from sketchtune.builder.cuda.plan_shared import OFFSETS, packed_bytes
from sketchtune.builder.cuda.prelude import MmaSignature, with_prelude
from sketchtune.builder.cuda.threads import THREAD
from sketchtune.builder.cuda.unroll import MAX_UNROLLED
from sketchtune.builder.workspace import pack
from sketchtune.errors import Error
from sketchtune.ir import dtypes, ops
from sketchtune.ir.expr import Buffer, Const, Expr, Extern, Load, Op
from sketchtune.ir.index import ZERO, Index, Var
from sketchtune.ir.sizes import all_expressions
from sketchtune.ir.stmt import Block, Body, Evaluate, For, If, Stmt, Store
from sketchtune.ir.trips import trips_of, usual_trips
from sketchtune.language.func import PrimFunc
from sketchtune.target import Target

MAX_LOCAL_BYTES = 512 * 1024  # for a thread, on every compute capability
WORKSPACE_ALIGNMENT = 256  # as cudaMalloc gives

_MOVES = ptx.LOAD_VECTOR, ptx.STORE_VECTOR, ptx.COPY_ASYNC


class TensorMap(NamedTuple):
    """An array as TMA is told of it, and the box that one copy takes. Dimensions are innermost first."""

    place: tuple[int, int]  # a position and an offset, as in `Launch.arguments`
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes, of all dimensions but the first
    box: tuple[int, ...]
    swizzle: int  # 32, 64 or 128: the bytes in a row of the box


class Launch(NamedTuple):
    """One kernel of a program. Its grid and its blocks have the x axis only."""

    name: str
    blocks: int
    threads: int
    shared_bytes: int
    dynamic_bytes: int  # of those, what the launch has to ask for
    # For each argument, a position and an offset in bytes. After the parameters come the workspace and the status.
    arguments: tuple[tuple[int, int], ...]
    maps: tuple[TensorMap, ...] = ()  # passed by value, after the arguments


def emit(func: PrimFunc, scalars: set[Buffer], target: Target) -> tuple[str, tuple[Launch, ...], int, tuple[int, ...]]:
    """The source, its launches, the bytes of its workspace, and the alignment in bytes that each parameter needs."""
    workspace, kernels = kernels_of(func)
    offsets = pack(workspace, tuple(kernels), WORKSPACE_ALIGNMENT)
    places = {buffer: (position, 0) for position, buffer in enumerate(func.buffers)}
    places |= {buffer: (len(func.buffers), offset) for buffer, offset in offsets.items()}
    places[STATUS] = len(func.buffers) + 1, 0
    texts, launches = [], []
    for number, kernel in enumerate(kernels):
        touched, size = used(kernel.body), packed_bytes(kernel.attrs[OFFSETS])
        has_checks = any(isinstance(expr, Op) and expr.name == ops.CHECK for expr in all_expressions(kernel.body))
        arguments = [buffer for buffer in places if buffer in touched or (buffer is STATUS and has_checks)]
        shape = kernel.extent, kernel.attrs[THREAD].extent, size, size * (size > target.limits.static_shared_bytes)
        maps = {expr: _tensor_map(expr, places) for expr in ptx.calls(kernel.body, ptx.TENSOR_MAP)}
        name, passed = f"{identifier(func.name)}_kernel{number}", tuple(map(places.__getitem__, arguments))
        launches.append(Launch(name, *shape, passed, tuple(maps.values())))
        texts.append(_KernelWriter(scalars, list(maps)).text(kernel, launches[-1], arguments))
    alignments = {buffer: buffer.itemsize for buffer in func.buffers}
    for buffer, alignment in _wide_accesses(tuple(kernels)):
        if buffer in alignments:
            alignments[buffer] = max(alignments[buffer], alignment)
    source = with_prelude("\n".join(texts), map(_product, ptx.calls(tuple(kernels), ptx.MMA, ptx.WGMMA)))
    return source, tuple(launches), packed_bytes(offsets), tuple(alignments.values())


def _product(expr: Extern) -> MmaSignature:
    c, a, b = (arg.dtype for arg in expr.args if isinstance(arg, Load))
    return MmaSignature(c, a, b, columns.const if isinstance(columns := expr.args[0], Index) else None)


def _tensor_map(expr: Extern, places: dict[Buffer, tuple[int, int]]) -> TensorMap:
    first, numbers = expr.args[0], [arg.const for arg in expr.args if isinstance(arg, Index)]
    assert isinstance(first, Load)
    rank, size = len(numbers) // 3, dtypes.itemsize(first.dtype)
    shape, strides, box = (tuple(numbers[start : start + rank]) for start in range(0, len(numbers), rank))
    return TensorMap(places[first.buffer], size, shape, tuple(size * step for step in strides[1:]), box, box[0] * size)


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


def _extreme(name: str, *indices: Index) -> Index:
    return reduce(lambda a, b: ops.index(ops.op(name, a, b)), indices)


def _has_own_trips(loop: For) -> bool:
    """Whether a loop should stop short of its extent. For a mere tail it keeps that, so that NVRTC can unroll it."""
    trips = trips_of(loop)
    return (
        trips.is_loaded or usual_trips(loop) < loop.extent or (trips.before != ops.TRUE and loop.extent > MAX_UNROLLED)
    )


class _KernelWriter(Expressions):
    def __init__(self, scalars: set[Buffer], maps: list[Extern]) -> None:
        super().__init__(scalars)
        self.maps = {expr: f"map{number}" for number, expr in enumerate(maps)}

    def text(self, kernel: For, launch: Launch, arguments: list[Buffer]) -> str:
        local = list(dict.fromkeys(allocated(kernel.body)))
        if (size := sum(map(span_bytes, local))) > MAX_LOCAL_BYTES:
            raise Error(
                f"a thread needs {size:,} bytes of local memory for {max(local, key=lambda b: b.shape).name}, and the "
                f'limit is {MAX_LOCAL_BYTES:,}; compute it at an inner loop, or give it the scope "global"'
            )
        changed = _changed(kernel.body)
        parameters = [
            f"{TYPES[b.dtype]} {self.name(b)}" if b in self.scalars else self.declaration(b, b in changed)
            for b in arguments
            if b is not STATUS
        ]
        parameters += ["int* status"] * (STATUS in arguments)
        parameters += [f"const __grid_constant__ TensorMap {name}" for name in self.maps.values()]
        self.lines = [
            f"// {launch.blocks} blocks of {launch.threads} threads",
            f'extern "C" __global__ void __launch_bounds__({launch.threads}) {launch.name}(',
            "    " + ",\n    ".join(parameters) + ") {",
            f"  const int {self.name(kernel.var)} = blockIdx.x, {self.name(kernel.attrs[THREAD])} = threadIdx.x;",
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
        before, starts, stops, condition, body = trips_of(loop)
        if before != ops.TRUE:
            self.lines.append(f"{indent}if ({self.bare(before)})")
        var, end = self.name(loop.var), self.name(Var(f"{loop.var.name}_end", loop.extent))
        # Both ends are clamped, so that they fit the variable's type.
        start = _extreme("min", Index(loop.extent), _extreme("max", ZERO, *starts))
        stop = _extreme("max", ZERO, _extreme("min", Index(loop.extent), *stops))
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
