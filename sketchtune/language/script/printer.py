"""Prints a function as TVMScript, in one dialect. Parsing the text gives an equal function."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from sketchtune.analysis.key import stated_read_order
from sketchtune.ir import ops
from sketchtune.ir.expr import Buffer, Region
from sketchtune.ir.function import Function
from sketchtune.ir.index import Size, Symbolic, Var
from sketchtune.ir.rewrite import free_vars
from sketchtune.ir.sizes import size_of
from sketchtune.ir.spelling import Speller, identifier, literal
from sketchtune.ir.stmt import Block, Body, Definition, Evaluate, For, If, Stmt, Store
from sketchtune.ir.trips import ENDLESS

_INDENT = "    "


def script(func: Function, *, underline: Stmt | None = None, sizes: Mapping[Var, int | range] | None = None) -> str:
    """The text of `func`. `underline` marks one statement with ^^^; `sizes` gives size variables a value or a range."""
    return _Printer(underline).function(func, sizes or {})


def _declared(var: Var, value: int | range | None) -> str:
    if value is None and isinstance(var, Size) and var.has_range:
        value = var.values
    return "T.int32()" if value is None else f"T.int32({value})" if isinstance(value, range) else str(value)


def _is_while(loop: For) -> bool:
    is_endless = loop.extent == ENDLESS and loop.kind == "serial" and not loop.attrs
    return is_endless and loop.var not in free_vars(Definition("", (), loop.body))


class _Printer:
    def __init__(self, underline: Stmt | None) -> None:
        self.underline = underline
        self.spell = Speller()
        self.lines: list[str] = []
        self.depth = 1
        self.loops: set[Var] = set()

    def function(self, func: Function, sizes: Mapping[Var, int | range]) -> str:
        for buffer in func.buffers:
            self.spell.name(buffer)
        if func.attrs:
            self.line(f"T.func_attr({literal(dict(func.attrs))})")
        after_attrs = len(self.lines)
        params = ", ".join([self.parameter(buffer) for buffer in func.buffers])
        root = func.root
        lone_block = len(root.body) == 1 and isinstance(root.body[0], Block) and root.body[0].name == "root"
        marked = isinstance(self.underline, Block) and self.underline.definition is root
        if root.attrs or root.views or root.declared or lone_block or marked:
            with self.suite('with T.block("root"):', self.underline if marked else None):
                self.definition(root)
        else:
            self.definition(root)
        self.lines[after_attrs:after_attrs] = [
            f"{_INDENT}{self.spell.name(var)} = {_declared(var, sizes.get(var))}" for var in self.spell.free
        ]
        header = ["@T.prim_func", f"def {identifier(func.name)}({params}):"]
        return "\n".join([*header, *(self.lines or [f"{_INDENT}pass"])]) + "\n"

    def parameter(self, buffer: Buffer) -> str:
        name = self.spell.name(buffer)
        if buffer.scalar:
            return f"{name}: T.{buffer.dtype}"
        if not (buffer.sizes or any(isinstance(size, Symbolic) for size in buffer.shape)):
            return f"{name}: T.Buffer({self.layout(buffer)})"
        handle = self.spell.reserve(f"{name}_handle")
        self.line(f"{name} = T.match_buffer({handle}, {self.layout(buffer)})")
        return f"{handle}: T.handle"

    def layout(self, buffer: Buffer) -> str:
        strides = f", strides={self.spell.shape(buffer.strides)}" if buffer.strides else ""
        scope = f", scope={literal(buffer.scope)}" if buffer.scope != "global" else ""
        sizes = f", sizes=[{', '.join(map(self.spell.expr, buffer.sizes))}]" if buffer.sizes else ""
        return f'{self.spell.shape(buffer.shape)}, "{buffer.dtype}"{strides}{scope}{sizes}'

    def line(self, text: str, stmt: Stmt | None = None) -> None:
        self.lines.append(_INDENT * self.depth + text)
        if stmt is not None and stmt is self.underline:
            self.lines.append(_INDENT * self.depth + "^" * len(text))

    @contextmanager
    def suite(self, header: str, stmt: Stmt | None = None) -> Iterator[None]:
        self.line(header, stmt)
        self.depth += 1
        start = len(self.lines)
        yield
        if len(self.lines) == start:
            self.line("pass")
        self.depth -= 1

    def body(self, body: Body) -> None:
        for stmt in body:
            match stmt:
                case For() if _is_while(stmt):
                    self.while_(stmt)
                case For():
                    self.loop(stmt)
                case Block():
                    self.block(stmt)
                case Store():
                    self.line(f"{self.spell.element(stmt.buffer, stmt.indices)} = {self.spell.expr(stmt.value)}", stmt)
                case Evaluate():
                    self.line(f"T.evaluate({self.spell.expr(stmt.value)})", stmt)
                case If():
                    with self.suite(f"if {self.spell.expr(stmt.condition)}:", stmt):
                        self.body(stmt.body)
                    if stmt.orelse:
                        with self.suite("else:"):
                            self.body(stmt.orelse)

    def while_(self, loop: For) -> None:
        match loop.body:
            case (If(condition, body, ()) as guard,) if guard is not self.underline and condition != ops.TRUE:
                test = self.spell.expr(condition)
            case body:
                test = "True"
        with self.suite(f"while {test}:", loop):
            self.body(body)

    def loop(self, loop: For) -> None:
        run = [loop]
        while self.is_plain(loop) and len(run[-1].body) == 1:
            if not (isinstance(inner := run[-1].body[0], For) and self.is_plain(inner)):
                break
            run.append(inner)
        args = [self.spell.extent(each.extent) for each in run]
        if loop.kind == "thread_binding":
            args.append(f"thread={literal(loop.thread)}")
        if loop.attrs:
            args.append(f"annotations={literal(dict(loop.attrs))}")
        call = "T.grid" if len(run) > 1 else "range" if loop.kind == "serial" and not loop.attrs else f"T.{loop.kind}"
        variables = [each.var for each in run]
        self.loops.update(variables)
        with (
            self.spell.scope(variables) as names,
            self.suite(f"for {', '.join(names)} in {call}({', '.join(args)}):", loop),
        ):
            self.body(run[-1].body)

    def is_plain(self, loop: For) -> bool:
        return loop.kind == "serial" and not loop.attrs and loop is not self.underline and not _is_while(loop)

    def block(self, block: Block) -> None:
        axes = block.definition.axes
        bindings = [self.spell.index(binding) for binding in block.bindings]
        guard = ops.conjuncts(ops.all_of(block.guard))
        where = self.spell.expr(ops.all_of(guard))
        one_to_one = len(axes) > 1 and all(
            isinstance(loop := binding.atom, Var)
            and loop in self.loops
            and size_of(loop.extent) == size_of(axis.var.extent)
            for axis, binding in zip(axes, block.bindings)
        )
        header = f"with T.block({literal(block.name or 'block')}):"
        with self.suite(header, block), self.spell.scope(axis.var for axis in axes) as names:
            if one_to_one:
                kinds = "".join("R" if axis.reduce else "S" for axis in axes)
                self.line(f'{", ".join(names)} = T.axis.remap("{kinds}", [{", ".join(bindings)}])')
            else:
                for name, axis, binding in zip(names, axes, bindings):
                    kind = "reduce" if axis.reduce else "spatial"
                    self.line(f"{name} = T.axis.{kind}({self.spell.extent(axis.var.extent)}, {binding})")
            if guard:
                self.line(f"T.where({where})")
            self.definition(block.definition)

    def definition(self, definition: Definition) -> None:
        if definition.declared:
            for side, regions in zip(("reads", "writes"), definition.declared):
                self.line(f"T.{side}({', '.join(map(self.spell.region, regions))})")
        elif order := stated_read_order(definition):
            self.line(f"T.reads({', '.join(self.spell.region(Region.whole(buffer)) for buffer in order)})")
        if definition.attrs:
            self.line(f"T.block_attr({literal(dict(definition.attrs))})")
        for buffer in definition.allocs:
            self.line(f"{self.spell.name(buffer)} = T.alloc_buffer({self.layout(buffer)})")
        for view in definition.views:
            assert view.window
            self.line(
                f"{self.spell.name(view)} = T.match_buffer({self.spell.region(view.window)}, {self.layout(view)})"
            )
        if definition.init:
            with self.suite("with T.init():"):
                self.body(definition.init)
        self.body(definition.body)
