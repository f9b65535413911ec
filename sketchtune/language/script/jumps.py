"""`break` and `continue`, as flags and conditions.

    for i in range(64):                     running[()] = True
        if A[i] < 0:                        for i in range(64):
            break                    ->         if running[()]:
        B[i] = A[i]                                 if A[i] < 0: running[()] = False
                                                    else: B[i] = A[i]

The flag of a `break` guards the whole body, so it is the loop's trip count too. The parser writes each jump as a store
to its flag, and what follows one is put under a condition here.
"""

import ast
from collections.abc import Sequence
from dataclasses import dataclass, field

from sketchtune.ir import ops
from sketchtune.ir.expr import Buffer, Load
from sketchtune.ir.sizes import all_expressions
from sketchtune.ir.stmt import Block, Body, If, Stmt, Store, walk, with_bodies


@dataclass(frozen=True)
class Jumps:
    """The flags of one loop. Each is true until its jump is made."""

    running: Buffer = field(default_factory=lambda: Buffer("running", (), "bool", "local"))  # until a `break`
    active: Buffer = field(default_factory=lambda: Buffer("active", (), "bool", "local"))  # until a `continue`

    def jump(self, node: ast.Break | ast.Continue) -> Store:
        return Store(self.running if isinstance(node, ast.Break) else self.active, (), ops.FALSE)

    def flags_in(self, body: Body) -> list[Buffer]:
        stored = {stmt.buffer for stmt in walk(body) if isinstance(stmt, Store)}
        return [flag for flag in (self.running, self.active) if flag in stored]

    def resolved(self, body: Body) -> Body:
        """Make the statements after each jump depend on it. A `continue` keeps its flag only if that is tested."""
        body = self._guarded(body)
        return body if Load(self.active, ()) in all_expressions(body) else self._without_continue(body)

    def _guarded(self, body: Body) -> Body:
        at = next((at for at, stmt in enumerate(body) if self.flags_in((stmt,))), None)
        if at is None:
            return body
        stmt, rest = body[at], body[at + 1 :]
        if self._always_jumps((stmt,)):
            rest = ()
        elif isinstance(stmt, If) and self._always_jumps(stmt.body):
            stmt, rest = If(stmt.condition, stmt.body, stmt.orelse + rest), ()
        elif isinstance(stmt, If) and self._always_jumps(stmt.orelse):
            stmt, rest = If(stmt.condition, stmt.body + rest, stmt.orelse), ()
        not_jumped = ops.all_of(Load(flag, ()) for flag in self.flags_in((stmt,)))
        return *body[:at], with_bodies(stmt, self._guarded), *([If(not_jumped, self._guarded(rest))] if rest else [])

    def _always_jumps(self, body: Body) -> bool:
        return any(
            (isinstance(stmt, Store) and stmt.buffer in (self.running, self.active))
            or (isinstance(stmt, If) and self._always_jumps(stmt.body) and self._always_jumps(stmt.orelse))
            or (isinstance(stmt, Block) and not stmt.guard and self._always_jumps(stmt.definition.body))
            for stmt in body
        )

    def _without_continue(self, body: Body) -> Body:
        kept: list[Stmt] = []
        for stmt in body:
            if self.active not in self.flags_in((stmt,)):
                kept.append(stmt)
            elif isinstance(new := with_bodies(stmt, self._without_continue), If) and not new.body:
                kept += [If(ops.op("not", new.condition), new.orelse)] if new.orelse else []
            elif not isinstance(new, Store):
                kept.append(new)
        return tuple(kept)


def has_jump(nodes: Sequence[ast.AST]) -> bool:
    """Whether the body of a loop has a `break` or a `continue` of its own."""
    return any(
        isinstance(node, ast.Break | ast.Continue)
        or (isinstance(node, ast.If | ast.With) and has_jump(list(ast.iter_child_nodes(node))))
        for node in nodes
    )
