"""The statements of a script, turned into the IR's."""

import ast
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import numpy as np

from sketchtune.analysis.access import Context
from sketchtune.errors import Error
from sketchtune.ir import dtypes, limits, ops
from sketchtune.ir.expr import Buffer, Expr, Extern, Load
from sketchtune.ir.function import Function
from sketchtune.ir.index import MEMORY, Index, Var
from sketchtune.ir.sizes import has_extern, is_fixed
from sketchtune.ir.spelling import Namer
from sketchtune.ir.stmt import Block, Body, Definition, Evaluate, For, If, Stmt, Store
from sketchtune.ir.trips import ENDLESS
from sketchtune.language.attrs import attributes, is_dialect
from sketchtune.language.empty import settle_empty_reduction
from sketchtune.language.script import forms
from sketchtune.language.script.blocks import OpenBlock
from sketchtune.language.script.buffers import ScriptBuffer, region_of
from sketchtune.language.script.declarations import Declarations
from sketchtune.language.script.interpreter import Interpreter, Unset
from sketchtune.language.script.jumps import Jumps, has_jump
from sketchtune.language.script.ranges import bound_of, cut_short
from sketchtune.language.script.variables import Number, Variable, Variables, require_assigned
from sketchtune.language.value import Value, as_tuple, cast, describe, dtype_name, to_index

# A named value is substituted at each use if it has one use, or at most this many operations (a few indexed loads).
_SUBSTITUTED_SIZE = 64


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


@dataclass
class _Suite:
    """A list of statements while it is being read."""

    of_block: bool  # whether this is the body of a block or the function, not of a loop, branch or init
    names: MutableMapping[str, Any]  # those that belong to its scope
    current: ast.stmt = field(default_factory=ast.Pass)
    rest: Sequence[ast.stmt] = ()  # the statements after the current one, last first
    stmts: list[Stmt] = field(default_factory=list)
    held: list[Buffer] = field(default_factory=list)
    last_use: dict[str, ast.stmt] = field(default_factory=dict)  # of each name in `rest`; filled when first needed


class _Reader:
    def __init__(self, interpreter: Interpreter, variables: Variables) -> None:
        self.interpreter = interpreter
        self.variables = variables
        self.declarations = Declarations(interpreter)
        self.attrs: dict[str, Any] = {}
        self.block = self.root = OpenBlock("root")
        self.context = Context()
        self.loops: list[forms.Counter] = []  # those inside the innermost block
        self.depth = 0
        self.suites: list[_Suite] = []  # those being read, outermost first
        self.jumps: Jumps | None = None  # of the innermost loop
        self.unnamed: set[Definition] = set()
        self.block_names = Namer()
        self.mentions = cache(_mentions)

    @contextmanager
    def scope(self, levels: int = 1) -> Iterator[None]:
        saved = self.interpreter.names, self.context, self.block, self.loops, self.jumps
        self.interpreter.names = self.interpreter.names.new_child()
        self.depth += levels
        limits.require(self.depth, limits.NESTING, "the nesting of loops, blocks and conditions", "flatten some")
        yield
        self.depth -= levels
        self.interpreter.names, self.context, self.block, self.loops, self.jumps = saved

    def define(self, name: str, value: object) -> None:
        self.interpreter.names[name] = value

    def suite(self, nodes: Sequence[ast.stmt], *, of_block: bool = False) -> Body:
        suite, pending = _Suite(of_block, self.interpreter.names.maps[0]), list(reversed(nodes))
        self.suites.append(suite)
        while pending:
            node, suite.rest = pending.pop(), pending
            suite.current = node
            try:
                new = [made for name in self.variables.types.get(node, ()) if (made := self.declare(name, suite))]
                count = len(suite.stmts)
                pending += reversed(self.statement(node, suite))
                if any(isinstance(outer.current, ast.For | ast.While) for outer in self.suites[:-1]):
                    require_assigned(new, tuple(suite.stmts[count:]))
            except Exception as error:
                raise self.interpreter.source.error(node, error) from error.__cause__
            if isinstance(node, ast.For | ast.While | ast.If | ast.With):
                self.leave_behind(node, suite)
        self.suites.pop()
        if of_block or not suite.held:
            self.block.held += suite.held
            return tuple(suite.stmts)
        return self.scoped(suite.held, tuple(suite.stmts))

    def leave_behind(self, node: ast.stmt, suite: _Suite) -> None:
        """Note the names that a statement assigned in its own scopes. A later use of one makes it a variable."""
        for name in self.mentions(node).rebound:
            is_no_number = name in suite.names and self.variables.types.get(node, {}).get(name, "") is None
            if is_no_number or not self.interpreter.knows(name):
                suite.names[name] = Unset(node)

    def owner(self, name: str) -> _Suite:
        """The suite whose scope a name belongs to."""
        return next(suite for suite in reversed(self.suites) if name in suite.names)

    def scoped(self, buffers: Sequence[Buffer], body: Body) -> Body:
        return (Block(Definition(self.block_names.fresh("scope"), (), body, allocs=tuple(buffers))),)

    def statement(self, node: ast.stmt, suite: _Suite) -> Sequence[ast.stmt]:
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
            case ast.AugAssign():
                self.assign(node.target, self.interpreter.binary(node.op, value(node.target), value(node.value)), suite)
            case ast.Expr(ast.Call(ast.Attribute(attr="where")) as call):
                # Within a block an axis is known to be in range, which is the very thing that a guard may test.
                with self.scope(0):
                    for each in (each for each in self.block.axes if each.binding):
                        self.define(each.axis.var.name, Value(self.block.outside(each.seen_as.expr)))
                    self.directive(value(call), suite)
                self.context = self.context.assuming(*self.block.guard)  # The axes of inner blocks may rely on it.
            case ast.Expr():
                self.directive(value(node.value), suite)
            case ast.Pass() | ast.Import() | ast.ImportFrom():
                pass
            case _:
                raise Error(
                    "this kind of statement is not supported; use for, while, if, with T.block, stores and names"
                )
        return ()

    def branch(self, nodes: Sequence[ast.stmt], condition: Expr) -> Body:
        with self.scope():
            self.context = self.context.assuming(condition)
            return self.suite(nodes)

    def loop(self, node: ast.For, suite: _Suite) -> None:
        loops = self.interpreter.value(node.iter)
        if not isinstance(loops, forms.Loops):
            fix = "range, T.serial, T.grid, T.parallel, T.vectorized, T.unroll or T.thread_binding"
            raise self.interpreter.source.error(node.iter, f"a loop runs over {fix}")
        spans = loops.spans[0] if isinstance(node.target, ast.Name) and len(loops.spans) == 1 else loops.spans
        targets = self.interpreter.unpack(node.target, spans)
        if len(targets) != len(loops.spans) or not targets:
            raise Error(f"{len(loops.spans)} loops need as many variables")
        made: list[tuple[Var, Index]] = []
        kept: list[Stmt] = []  # the stores of the counters that are used after the loop
        replaced: list[tuple[_Suite, str]] = []  # the outer names that counters take over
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
                    owner = self.owner(name.id)
                    if isinstance(outer, Variable) and outer.site is owner.current:
                        kept.append(self.assignment(name.id, outer, counter))
                    else:
                        replaced.append((owner, name.id))
                self.define(name.id, counter)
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

    def while_(self, node: ast.While, suite: _Suite) -> None:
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

    def start(self, flags: list[Buffer], suite: _Suite) -> None:
        suite.held += flags
        suite.stmts += [Store(flag, (), ops.TRUE) for flag in flags]

    def end_of_loop(self, end: object, loop: ast.For, suite: _Suite) -> Index:
        """Read a loop's start or stop. It is computed once, even if the loop overwrites what it loads."""
        value = Value(to_index(end))
        return to_index(self.hold("bound", value, suite) if self.overwrites(loop.body, value) else value)

    def with_(self, node: ast.With, header: object, target: ast.expr | None, suite: _Suite) -> None:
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
            raise Error("`with` takes T.block or T.init")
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
                self.define(name.id, block.add_axis(name.id, span))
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

    def require_block(self, what: str, suite: _Suite) -> None:
        if not suite.of_block or self.block is self.root:
            raise Error(f"{what} belongs directly inside a `with T.block(...)`")

    def directive(self, found: object, suite: _Suite) -> None:
        match found:
            case None | str() | forms.Directive("evaluate", (int(),)):
                pass
            case Value(expr=Extern() as expr) | forms.Directive("evaluate", (Value(expr=expr),)):
                suite.stmts.append(Evaluate(expr))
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

    def store(self, element: object, value: object, suite: _Suite) -> None:
        if not (isinstance(element, Value) and isinstance(target := element.expr, Load)) or target.buffer.scalar:
            raise Error(f"only one element of a buffer can be assigned to, not {describe(element)}")
        suite.stmts.append(Store(target.buffer, target.indices, cast(value, target.dtype).expr))

    def assign(self, target: ast.expr, value: object, suite: _Suite) -> None:
        if isinstance(target, ast.Subscript):
            self.store(self.interpreter.value(target), value, suite)
            return
        if isinstance(target, ast.Tuple | ast.List) and any(map(self.is_stored, target.elts)):
            if len(items := as_tuple(value)) != len(target.elts):
                raise Error(f"there are {len(target.elts)} targets here for {len(items)} values")
            # All values are taken before the first is stored, as in a swap.
            items = tuple(self.hold("value", item, suite) if _is_loaded(item) else item for item in items)
            for node, item in zip(target.elts, items):
                self.assign(node, item, suite)
            return
        for node, item in self.interpreter.unpack(target, value):
            name = node.id
            match item:
                case forms.BlockAxis(span, binding):
                    self.require_block("T.axis", suite)
                    self.define(name, axis := self.block.add_axis(name, span))
                    self.block.bind(axis, binding)
                case forms.Declaration():
                    self.block.allocs.append(buffer := self.declarations.buffer(name, item))
                    self.define(name, ScriptBuffer(buffer))
                case forms.Match():
                    if not suite.of_block:
                        raise Error("T.match_buffer belongs directly inside a block or the function")
                    self.define(name, ScriptBuffer(buffer := self.declarations.match(name, item)))
                    self.block.views += [buffer] if buffer.window else []
                case forms.SizeVariable():
                    item.variable.name = item.variable.name or name
                    known = self.interpreter.sizes.get(name)  # the signature may have used it already
                    self.define(name, known if known is not None and item.variable.name == name else item)
                case _:
                    self.name_value(name, item, suite)

    def is_stored(self, target: ast.expr) -> bool:
        """Whether assigning to a target is a store: to an element, or to a variable of an outer scope."""
        names = self.interpreter.names
        if isinstance(target, ast.Name):
            return target.id not in names.maps[0] and isinstance(names.get(target.id), Variable)
        return isinstance(target, ast.Subscript)

    def declare(self, name: str, suite: _Suite) -> Buffer | None:
        """Turn a name into a variable, before the statement that changes it. Return a new one, which starts as 0."""
        site, initial = suite.current, self.interpreter.names.get(name)
        if isinstance(initial, Number) and name not in suite.names:
            return None  # An earlier reading took it for this scope's own.
        if is_known := isinstance(initial, Number):
            self.variables.note_initial(site, name, initial)
        buffer = Buffer(name, (), self.variables.types[site][name] or "bool")
        # Under a condition on data, only a scope shows that each iteration can have a copy of its own.
        (self.block.allocs if self.context.certain else suite.held).append(buffer)
        suite.stmts.append(Store(buffer, (), cast(initial if is_known else 0, buffer.dtype).expr))
        self.define(name, Variable(buffer, site))
        return None if is_known else buffer

    def assignment(self, name: str, variable: Variable, value: object) -> Store:
        self.note_change(variable.site, name, value)
        return Store(variable.buffer, (), cast(value, variable.dtype).expr)

    def note_change(self, site: ast.stmt, name: str, value: object) -> None:
        if not isinstance(value, Number):
            raise Error(f"{name} is a number outside this loop, block or condition, so it cannot be {describe(value)}")
        has_doubles = any(buffer and buffer.dtype == "float64" for buffer in self.declarations.parameters.values())
        self.variables.note(site, name, value, "float64" if has_doubles else "float32")

    def name_value(self, name: str, value: object, suite: _Suite) -> None:
        value = value.item() if isinstance(value, np.generic) else value
        if name not in suite.names and isinstance(old := self.interpreter.names.get(name), Number):
            if isinstance(old, Variable):
                suite.stmts.append(self.assignment(name, old, value))
                return
            # It is a variable from the next reading on.
            self.note_change(self.owner(name).current, name, value)
        value = Value(value.expr) if isinstance(value, Variable) else value
        if isinstance(value, Value) and (value.size > _SUBSTITUTED_SIZE or MEMORY in ops.variables(value.expr)):
            until = self.lifetime(name, suite)
            uses = sum(self.mentions(stmt).read.count(name) for stmt in until)
            if until and _stores_last(until[-1]):
                until.pop()
            if self.overwrites(until, value) or (value.size > _SUBSTITUTED_SIZE and uses > 1):
                value = self.hold(name, value, suite)
        elif isinstance(value, tuple | list) and any(isinstance(item, Value) for item in value):
            held = (isinstance(item, Value) and self.overwrites(suite.rest[::-1], item) for item in value)
            value = tuple(self.hold(name, item, suite) if hold else item for item, hold in zip(value, held))
        self.define(name, value)

    def lifetime(self, name: str, suite: _Suite) -> list[ast.stmt]:
        """The statements after the current one, up to the last that may read the value being assigned to `name`."""
        if not suite.last_use:
            suite.last_use = {read: stmt for stmt in reversed(suite.rest) for read in self.mentions(stmt).read}
        following = []
        for stmt in reversed(suite.rest) if name in suite.last_use else ():
            following.append(stmt)
            if stmt is suite.last_use[name] or (isinstance(stmt, ast.Assign) and name in self.mentions(stmt).rebound):
                break
        return following

    def overwrites(self, nodes: Sequence[ast.stmt], value: Value) -> bool:
        """Whether statements that are yet to be read may change `value`."""
        loaded = {buffer.base for buffer in ops.loaded(value.expr) if not buffer.scalar}
        rebound: set[str] = set()
        for node in nodes if loaded else ():
            rebound |= self.mentions(node).rebound
            variables = (self.interpreter.names.get(name) for name in self.mentions(node).rebound)
            if any(isinstance(variable, Variable) and variable.buffer in loaded for variable in variables):
                return True
            for name in self.mentions(node).stored:
                target = self.interpreter.names.get(name)
                if name in rebound or not isinstance(target, ScriptBuffer) or target.buffer.base in loaded:
                    return True
        return has_extern((Evaluate(value.expr),)) and value.dtype in dtypes.DTYPES

    def hold(self, name: str, value: Value, suite: _Suite) -> Value:
        """Store a value in a scalar temporary at this point of the program, and return the load of that."""
        expr = value.precise or value.expr  # it may yet be combined with a float64
        buffer = Buffer(name, (), "int64" if isinstance(expr, Index) else expr.dtype, "local")
        suite.held.append(buffer)
        suite.stmts.append(Store(buffer, (), ops.cast(expr, buffer.dtype)))
        return Value(ops.cast(Load(buffer, ()), value.expr.dtype), precise=ops.cast(Load(buffer, ()), expr.dtype))


@dataclass
class _Mentions:
    """The names in a statement."""

    read: list[str] = field(default_factory=list)
    rebound: set[str] = field(default_factory=set)
    stored: set[str] = field(default_factory=set)  # "" for a buffer that is not given by its name


def _mentions(stmt: ast.stmt) -> _Mentions:
    found = _Mentions()
    for node in ast.walk(stmt):
        match node:
            case ast.Name(name, ast.Store()):
                found.rebound.add(name)
            case ast.Name(name) | ast.AugAssign(ast.Name(name)):
                found.read.append(name)
            case ast.Subscript(owner, _, ast.Store()):
                found.stored.add(getattr(owner, "id", ""))
            case ast.Attribute(attr="store"):
                found.stored.add("")
    return found


def _is_loaded(value: object) -> bool:
    return isinstance(value, Value) and MEMORY in ops.variables(value.expr)


def _stores_last(stmt: ast.stmt) -> bool:
    """Whether a statement reads all that it needs before it stores. A tuple's later targets are found after a store."""
    if isinstance(stmt, ast.Assign):
        return not isinstance(stmt.targets[0], ast.Tuple | ast.List)
    return isinstance(stmt, ast.AugAssign | ast.Expr)


def _annotated(value: object, annotation: object) -> object:
    if isinstance(annotation, forms.ScalarType) and isinstance(value, Value | int | float):
        is_index = isinstance(value, Value) and isinstance(value.expr, Index)
        return value if is_index and dtype_name(annotation) in ("int32", "int64") else cast(value, annotation)
    return value


def _own_attributes(attrs: object) -> dict[str, Any]:
    return attributes({k: v for k, v in attrs.items() if not is_dialect(k)} if isinstance(attrs, dict) else attrs)
