"""The names of a script, scope by scope. Each stands for a value, for a temporary that holds one, or for a variable."""

import ast
from collections.abc import MutableMapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np

from sketchtune.errors import Error
from sketchtune.ir import dtypes, ops
from sketchtune.ir.expr import Buffer, Load
from sketchtune.ir.index import MEMORY, Index
from sketchtune.ir.sizes import has_extern
from sketchtune.ir.stmt import Evaluate, Stmt, Store
from sketchtune.language.script.buffers import ScriptBuffer
from sketchtune.language.script.declarations import Declarations
from sketchtune.language.script.interpreter import Unset
from sketchtune.language.script.mentions import mentions, stores_last
from sketchtune.language.script.variables import Number, Variable, Variables
from sketchtune.language.value import Value, cast, describe

# A named value is substituted at each use if it has one use, or at most this many operations (a few indexed loads).
_SUBSTITUTED_SIZE = 64


@dataclass
class Suite:
    """A list of statements while it is being read."""

    of_block: bool  # whether this is the body of a block or the function, not of a loop, branch or init
    names: MutableMapping[str, Any]  # those that belong to its scope
    current: ast.stmt = field(default_factory=ast.Pass)
    rest: Sequence[ast.stmt] = ()  # the statements after the current one, last first
    stmts: list[Stmt] = field(default_factory=list)
    held: list[Buffer] = field(default_factory=list)
    last_use: dict[str, ast.stmt] = field(default_factory=dict)  # of each name in `rest`; filled when first needed


class Scopes:
    def __init__(self, declarations: Declarations, variables: Variables) -> None:
        self.declarations = declarations
        self.interpreter = declarations.interpreter
        self.variables = variables
        self.suites: list[Suite] = []  # those being read, outermost first
        self.mentions = cache(mentions)

    def define(self, name: str, value: object) -> None:
        self.interpreter.names[name] = value

    def leave_behind(self, node: ast.stmt, suite: Suite) -> None:
        """Note the names that a statement assigned in its own scopes. A later use of one makes it a variable."""
        for name in self.mentions(node).rebound:
            is_no_number = name in suite.names and self.variables.types.get(node, {}).get(name, "") is None
            if is_no_number or not self.interpreter.knows(name):
                suite.names[name] = Unset(node)

    def owner(self, name: str) -> Suite:
        """The suite whose scope a name belongs to."""
        return next(suite for suite in reversed(self.suites) if name in suite.names)

    def is_stored(self, target: ast.expr) -> bool:
        """Whether assigning to a target is a store: to an element, or to a variable of an outer scope."""
        names = self.interpreter.names
        if isinstance(target, ast.Name):
            return target.id not in names.maps[0] and isinstance(names.get(target.id), Variable)
        return isinstance(target, ast.Subscript)

    def declare(self, name: str, suite: Suite, allocs: list[Buffer]) -> Buffer | None:
        """Turn a name into a variable, before the statement that changes it. Return a new one, which starts as 0."""
        site, initial = suite.current, self.interpreter.names.get(name)
        if isinstance(initial, Number) and name not in suite.names:
            return None  # An earlier reading took it for this scope's own.
        if is_known := isinstance(initial, Number):
            self.variables.note_initial(site, name, initial)
        buffer = Buffer(name, (), self.variables.types[site][name] or "bool")
        allocs.append(buffer)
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

    def name_value(self, name: str, value: object, suite: Suite) -> None:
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
            if until and stores_last(until[-1]):
                until.pop()
            if self.overwrites(until, value) or (value.size > _SUBSTITUTED_SIZE and uses > 1):
                value = self.hold(name, value, suite)
        elif isinstance(value, tuple | list) and any(isinstance(item, Value) for item in value):
            held = (isinstance(item, Value) and self.overwrites(suite.rest[::-1], item) for item in value)
            value = tuple(self.hold(name, item, suite) if hold else item for item, hold in zip(value, held))
        self.define(name, value)

    def lifetime(self, name: str, suite: Suite) -> list[ast.stmt]:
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

    def hold(self, name: str, value: Value, suite: Suite) -> Value:
        """Store a value in a scalar temporary at this point of the program, and return the load of that."""
        expr = value.precise or value.expr  # it may yet be combined with a float64
        buffer = Buffer(name, (), "int64" if isinstance(expr, Index) else expr.dtype, "local")
        suite.held.append(buffer)
        suite.stmts.append(Store(buffer, (), ops.cast(expr, buffer.dtype)))
        return Value(ops.cast(Load(buffer, ()), value.expr.dtype), precise=ops.cast(Load(buffer, ()), expr.dtype))
