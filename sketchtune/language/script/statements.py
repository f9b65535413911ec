"""The statements of a script, turned into the IR's."""

import ast
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from sketchtune.analysis.access import Context
from sketchtune.errors import Error
from sketchtune.ir import limits, ops
from sketchtune.ir.expr import Buffer, Const, Expr, Extern, Load
from sketchtune.ir.function import Function
from sketchtune.ir.index import MEMORY, Index, Var
from sketchtune.ir.sizes import is_fixed
from sketchtune.ir.spelling import Namer
from sketchtune.ir.stmt import Block, Body, Definition, Evaluate, For, If, Stmt, Store
from sketchtune.ir.trips import ENDLESS
from sketchtune.language.attrs import attributes, is_dialect
from sketchtune.language.empty import settle_empty_reduction
from sketchtune.language.script import forms
from sketchtune.language.script import names as T
from sketchtune.language.script.blocks import OpenBlock
from sketchtune.language.script.buffers import ScriptBuffer, region_of
from sketchtune.language.script.declarations import Declarations
from sketchtune.language.script.interpreter import Interpreter, Unset
from sketchtune.language.script.jumps import Jumps, has_jump
from sketchtune.language.script.ranges import bound_of, cut_short
from sketchtune.language.script.scopes import Scopes, Suite
from sketchtune.language.script.tables import fill_table
from sketchtune.language.script.variables import Number, Variable, Variables, require_assigned
from sketchtune.language.value import Value, as_tuple, cast, describe, dtype_name, to_index


def read_function(function: ast.FunctionDef, new_interpreter: Callable[[], Interpreter]) -> Function:
    """Read a function, as often as it takes to find its variables and their types."""
    variables = Variables()
    while True:
        reader, variables.has_learnt = _Reader(new_interpreter(), variables), False
        try:
            found = _read(function, reader)
            if not variables.has_learnt:
                return found
        except Error:  # It may come of taking a variable for a constant.
            if unset := reader.interpreter.unset:
                variables.add(*unset)
            if not variables.has_learnt:
                raise


def _read(function: ast.FunctionDef, reader: "_Reader") -> Function:
    reader.declarations.read_signature(function)
    body = reader.suite(function.body, of_block=True)
    root = reader.block.close(body, Context()).definition
    match body:
        case (Block(Definition(axes=(), init=()) as own, (), ()),) if own.name == "root" or own in reader.unnamed:
            buffers = {"allocs": root.allocs + own.allocs, "views": root.views + own.views}
            root = replace(own, name="root", attrs={**root.attrs, **own.attrs}, **buffers)  # type: ignore[arg-type]
    return Function(function.name, reader.declarations.signature(), root, reader.attrs)


class _Reader:
    def __init__(self, interpreter: Interpreter, variables: Variables) -> None:
        self.interpreter = interpreter
        self.declarations = Declarations(interpreter)
        self.names = Scopes(self.declarations, variables)
        self.attrs: dict[str, Any] = {}
        self.block = self.root = OpenBlock("root")
        self.context = Context()
        self.loops: list[forms.Counter] = []  # those inside the innermost block
        self.depth = 0
        self.jumps: Jumps | None = None  # of the innermost loop
        self.unnamed: set[Definition] = set()
        self.block_names = Namer()

    @contextmanager
    def scope(self, levels: int = 1) -> Iterator[None]:
        saved = self.interpreter.names, self.context, self.block, self.loops, self.jumps
        self.interpreter.names = self.interpreter.names.new_child()
        self.depth += levels
        limits.require(self.depth, limits.NESTING, "the nesting of loops, blocks and conditions", "flatten some")
        yield
        self.depth -= levels
        self.interpreter.names, self.context, self.block, self.loops, self.jumps = saved

    def suite(self, nodes: Sequence[ast.stmt], *, of_block: bool = False) -> Body:
        suite, pending = Suite(of_block, self.interpreter.names.maps[0]), list(reversed(nodes))
        self.names.suites.append(suite)
        while pending:
            node, suite.rest = pending.pop(), pending
            suite.current = node
            try:
                # Under a condition on data, only a scope shows that each iteration can have a copy of its own.
                allocs = self.block.allocs if self.context.certain else suite.held
                changed = self.names.variables.types.get(node, ())
                new = [made for name in changed if (made := self.names.declare(name, suite, allocs))]
                count = len(suite.stmts)
                pending += reversed(self.statement(node, suite))
                if any(isinstance(outer.current, ast.For | ast.While) for outer in self.names.suites[:-1]):
                    require_assigned(new, tuple(suite.stmts[count:]))
            except Exception as error:
                raise self.interpreter.source.error(node, error) from error.__cause__
            if isinstance(node, ast.For | ast.While | ast.If | ast.With):
                self.names.leave_behind(node, suite)
        self.names.suites.pop()
        if of_block or not suite.held:
            self.block.held += suite.held
            return tuple(suite.stmts)
        return self.scoped(suite.held, tuple(suite.stmts))

    def scoped(self, buffers: Sequence[Buffer], body: Body) -> Body:
        return (Block(Definition(self.block_names.fresh("scope"), (), body, allocs=tuple(buffers))),)

    def statement(self, node: ast.stmt, suite: Suite) -> Sequence[ast.stmt]:
        """Add what `node` means to `suite`. Returns statements to read in its place: the branch of a constant `if`."""
        value = self.interpreter.value
        match node:
            case ast.For(orelse=[]):
                self.loop(node, suite)
            case ast.While(orelse=[]):
                self.while_(node, suite)
            case ast.Break() | ast.Continue():
                if self.jumps is None:
                    raise Error("`break` and `continue` belong inside a loop, and not in a T.init")
                suite.stmts.append(self.jumps.jump(node))
            case ast.With(items=[item]):
                self.with_(node, value(item.context_expr), item.optional_vars, suite)
            case ast.If():
                if not isinstance(test := value(node.test), Value):
                    suite.last_use.clear()
                    return node.body if test else node.orelse
                condition = cast(test, "bool").expr
                then, otherwise = self.branch(node.body, condition), self.branch(node.orelse, ops.op("not", condition))
                suite.stmts.append(If(condition, then, otherwise))
            case ast.Assign(targets=[target]):
                self.assign(target, value(node.value), suite)
            case ast.AnnAssign(value=ast.expr() as right):
                self.assign(node.target, _annotated(value(right), value(node.annotation)), suite)
            case ast.AnnAssign(ast.Name(), annotation, None):
                self.assign(node.target, cast(0, value(annotation)), suite)
            case ast.Assert():
                T.Assert(value(node.test))
            case ast.AugAssign():
                self.assign(node.target, self.interpreter.binary(node.op, value(node.target), value(node.value)), suite)
            case ast.Expr(ast.Call(ast.Attribute(attr="where")) as call):
                # Within a block an axis is known to be in range, which is the very thing that a guard may test.
                with self.scope(0):
                    for each in (each for each in self.block.axes if each.binding):
                        self.names.define(each.axis.var.name, Value(self.block.outside(each.seen_as.expr)))
                    self.directive(value(call), suite)
                self.context = self.context.assuming(*self.block.guard)  # The axes of inner blocks may rely on it.
            case ast.Expr():
                self.directive(value(node.value), suite)
            case ast.Pass() | ast.Import() | ast.ImportFrom():
                pass
            case ast.Return():
                raise Error("a program returns nothing; write its results to parameters, which a call then returns")
            case _:
                raise Error(
                    "this kind of statement is not supported; use for, while, if, with T.block, stores and names"
                )
        return ()

    def branch(self, nodes: Sequence[ast.stmt], condition: Expr) -> Body:
        with self.scope():
            self.context = self.context.assuming(condition)
            return self.suite(nodes)

    def loop(self, node: ast.For, suite: Suite) -> None:
        loops = self.interpreter.value(node.iter)
        if not isinstance(loops, forms.Loops):
            fix = "range, T.serial, T.grid, T.parallel, T.vectorized, T.unroll or T.thread_binding"
            raise self.interpreter.source.error(node.iter, f"a loop runs over {fix}, not {forms.named(loops)}")
        spans = loops.spans[0] if isinstance(node.target, ast.Name) and len(loops.spans) == 1 else loops.spans
        targets = self.interpreter.unpack(node.target, spans)
        if len(targets) != len(loops.spans) or not targets:
            raise Error(f"{len(loops.spans)} loops need as many variables")
        made: list[tuple[Var, Index]] = []
        kept: list[Stmt] = []  # the stores of the counters that are used after the loop
        replaced: list[tuple[Suite, str]] = []  # the outer names that counters take over
        outside = self.interpreter.names
        with self.scope(len(targets)):
            for name, span in targets:
                if type(span.step) is not int or not span.step:
                    raise Error("the step of a loop must be a constant other than 0")
                start, stop = (self.end_of_loop(end, node, suite) for end in (span.start, span.stop))
                extent = -((start - stop) // span.step)
                made.append((var := Var(name.id, bound_of(extent)), extent))
                counter = forms.Counter(var, start, span.step)
                if isinstance(outer := outside.get(name.id), Number):
                    owner = self.names.owner(name.id)
                    if isinstance(outer, Variable) and outer.site is owner.current:
                        kept.append(self.names.assignment(name.id, outer, counter))
                    else:
                        replaced.append((owner, name.id))
                self.names.define(name.id, counter)
                self.loops = [*self.loops, counter]
                if not is_fixed(extent):
                    self.context = self.context.assuming(ops.op("lt", var.index, extent))
                self.context = self.context._replace(certain=self.context.certain and var.extent > 0)
            body, breaks = self.loop_body(node, tuple(kept))
        self.start(breaks, suite)
        for owner, hint in replaced:
            owner.names[hint] = Unset(owner.current)
        for var, extent in reversed(made):
            loop = For(var, body, loops.kind, loops.thread, attributes(loops.annotations or {}))
            body = settle_empty_reduction(loop if is_fixed(extent) else cut_short(loop, extent))
        suite.stmts += body

    def while_(self, node: ast.While, suite: Suite) -> None:
        """Read a `while` as a loop with an endless bound, whose guard is its condition."""
        test = self.interpreter.value(node.test)
        if not isinstance(test, Value) and not test:
            return
        with self.scope():
            condition = cast(test, "bool").expr if isinstance(test, Value) else ops.TRUE
            self.context = self.context.assuming(condition)._replace(certain=False)
            body, breaks = self.loop_body(node, (), condition)
        self.start(breaks, suite)
        suite.stmts.append(For(Var("trip", ENDLESS), body))

    def loop_body(
        self, node: ast.For | ast.While, first: Body, condition: Expr = ops.TRUE
    ) -> tuple[Body, list[Buffer]]:
        """Read a loop's body, to run after `first` while `condition` holds. Return it, and the flag of any `break`."""
        jumps = self.jumps = Jumps()
        self.context = self.context._replace(certain=self.context.certain and not has_jump(node.body))
        body = first + self.suite(node.body)
        body = jumps.resolved(body) if has_jump(node.body) else body
        flags = jumps.flags_in(body)
        if jumps.active in flags:
            body = self.scoped([jumps.active], (Store(jumps.active, (), ops.TRUE), *body))
        breaks = [flag for flag in flags if flag is jumps.running]
        guard = ops.all_of([*(Load(flag, ()) for flag in breaks), condition])
        return (body if guard == ops.TRUE else (If(guard, body),)), breaks

    def start(self, flags: list[Buffer], suite: Suite) -> None:
        suite.held += flags
        suite.stmts += [Store(flag, (), ops.TRUE) for flag in flags]

    def end_of_loop(self, end: object, loop: ast.For, suite: Suite) -> Index:
        """Read a loop's start or stop. It is computed once, even if the loop overwrites what it loads."""
        value = Value(to_index(end))
        return to_index(self.names.hold("bound", value, suite) if self.names.overwrites(loop.body, value) else value)

    def with_(self, node: ast.With, header: object, target: ast.expr | None, suite: Suite) -> None:
        if isinstance(header, forms.Init):
            self.require_block("T.init", suite)
            if self.block.init is not None:
                raise Error("this block has a T.init already; put all of it in one")
            with self.scope():
                self.jumps = None
                init = self.suite(node.body)
            self.block.init = init
            return
        if not isinstance(header, forms.BlockHeader):
            raise Error(f"`with` takes T.block or T.init, not {forms.named(header)}")
        spans = header.spans[0] if isinstance(target, ast.Name) and len(header.spans) == 1 else header.spans
        axes = self.interpreter.unpack(target, spans) if target else []
        if len(axes) != len(header.spans):
            raise Error("name each axis of the block, as in `as [vi, vj]`")
        if self.block.guard:  # The outer block's guard is on its loops, and may exclude values of its axes.
            self.context = self.context._replace(certain=False)
        around, context = self.loops, self.context
        with self.scope():
            self.block, self.loops = (block := OpenBlock(header.name or self.block_names.fresh("block"))), []
            for name, span in axes:
                self.names.define(name.id, block.add_axis(name.id, span))
            body = self.suite(node.body, of_block=True)
        implied: list[Var] = []
        if all(each.binding is None for each in block.axes):  # the oldest dialect: the loops are the axes, or implied
            if not around:
                implied = [Var(f"i{position}", each.axis.var.extent) for position, each in enumerate(block.axes)]
                around = [forms.Counter(var, each.start, 1) for var, each in zip(implied, block.axes)]
            for each, counter in zip(block.axes, around if len(around) == len(block.axes) else ()):
                block.bind(each.seen_as, counter)
        closed = block.close(body, context)
        self.unnamed |= set() if header.name else {closed.definition}
        body = (closed,)
        for var in reversed(implied):
            body = settle_empty_reduction(For(var, body))
        suite.stmts += body

    def require_block(self, what: str, suite: Suite) -> None:
        if not suite.of_block or self.block is self.root:
            raise Error(f"{what} belongs directly inside a `with T.block(...)`")

    def directive(self, found: object, suite: Suite) -> None:
        match found:
            case None | str() | forms.Directive("evaluate", (int() | None | Value(expr=Const()),)):
                pass
            case Value(expr=Extern() as expr) | forms.Directive("evaluate", (Value(expr=expr),)):
                suite.stmts.append(Evaluate(expr))
            case forms.Expansion():
                with self.scope(), self.interpreter.inside(found):
                    self.jumps = None
                    suite.stmts += self.suite(found.macro.definition.body)
            case forms.Directive("store", (element, value)):
                self.store(element, value, suite)
            case forms.Directive("func_attr", (attrs,)):
                self.attrs |= _own_attributes(attrs)
            case forms.Directive("block_attr", (attrs,)) if suite.of_block:
                self.block.attrs |= _own_attributes(attrs)
            case forms.Directive("reads" | "writes" as side, regions) if suite.of_block:
                self.block.regions.setdefault(side, []).extend(map(region_of, regions))
            case forms.Directive(name, args) if name != "evaluate":
                self.require_block(f"T.{name}", suite)
                if name == "bind":
                    self.block.bind(*args)
                else:
                    self.block.guard.append(self.block.outside(cast(args[0], "bool").expr))
            case _:
                raise Error("this statement has no effect; assign it to a name or to an element of a buffer")

    def store(self, element: object, value: object, suite: Suite) -> None:
        if not (isinstance(element, Value) and isinstance(target := element.expr, Load)) or target.buffer.scalar:
            raise Error(f"only one element of a buffer can be assigned to, not {describe(element)}")
        suite.stmts.append(Store(target.buffer, target.indices, cast(value, target.dtype).expr))

    def assign(self, target: ast.expr, value: object, suite: Suite) -> None:
        if isinstance(target, ast.Subscript):
            self.store(self.interpreter.value(target), value, suite)
            return
        if isinstance(target, ast.Tuple | ast.List) and any(map(self.names.is_stored, target.elts)):
            if len(items := as_tuple(value)) != len(target.elts):
                raise Error(f"there are {len(target.elts)} targets here for {len(items)} values")
            # All values are taken before the first is stored, as in a swap.
            items = tuple(self.names.hold("value", item, suite) if _is_loaded(item) else item for item in items)
            for node, item in zip(target.elts, items):
                self.assign(node, item, suite)
            return
        for node, item in self.interpreter.unpack(target, value):
            name = node.id
            match item:
                case forms.BlockAxis(span, binding):
                    self.require_block("T.axis", suite)
                    self.names.define(name, axis := self.block.add_axis(name, span))
                    self.block.bind(axis, binding)
                case forms.Declaration() if item.data is not None:
                    self.names.define(name, self.declarations.on_data(name, item))
                case forms.Table(values, declaration):
                    self.root.allocs.append(buffer := self.declarations.buffer(name, declaration))
                    outermost = next(each for each in self.names.suites if not isinstance(each.current, ast.With))
                    outermost.stmts.append(fill_table(buffer, as_tuple(values), self.block_names.fresh(name)))
                    self.names.define(name, ScriptBuffer(buffer))
                case forms.Declaration():
                    self.block.allocs.append(buffer := self.declarations.buffer(name, item))
                    self.names.define(name, ScriptBuffer(buffer))
                case forms.Match():
                    if not suite.of_block:
                        raise Error("T.match_buffer belongs directly inside a block or the function")
                    self.names.define(name, ScriptBuffer(buffer := self.declarations.match(name, item)))
                    self.block.views += [buffer] if buffer.window else []
                case forms.SizeVariable():
                    item.variable.name = item.variable.name or name
                    known = self.interpreter.sizes.get(name)  # the signature may have used it already
                    self.names.define(name, known if known is not None and item.variable.name == name else item)
                case _:
                    self.names.name_value(name, item, suite)


def _is_loaded(value: object) -> bool:
    return isinstance(value, Value) and MEMORY in ops.variables(value.expr)


def _annotated(value: object, annotation: object) -> object:
    if isinstance(annotation, forms.ScalarType) and isinstance(value, Value | int | float):
        is_index = isinstance(value, Value) and isinstance(value.expr, Index)
        return value if is_index and dtype_name(annotation) in ("int32", "int64") else cast(value, annotation)
    return value


def _own_attributes(attrs: object) -> dict[str, Any]:
    return attributes({k: v for k, v in attrs.items() if not is_dialect(k)} if isinstance(attrs, dict) else attrs)
