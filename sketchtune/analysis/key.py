"""The structural hash of a function. Databases store it, so what is serialised here must never change.

It ignores names, the order of an index's terms, the order of allocations, the choice between `a > b` and `b < a`, and
the check on a loop's loaded length, which changes no result.
"""

import hashlib
import json
from dataclasses import replace

from sketchtune.analysis.access import reads
from sketchtune.ir import ops
from sketchtune.ir.expr import Buffer, Const, Expr, Extern, Handle, Load, Op, Region
from sketchtune.ir.function import Function
from sketchtune.ir.index import Atom, Digit, Index, Opaque, Size, Symbolic, Var
from sketchtune.ir.stmt import Attrs, Block, Body, Definition, Evaluate, For, If, Stmt, Store, walk

_MIRRORED = {"gt": "lt", "ge": "le"}


def structural_key(func: Function) -> str:
    writer = _Serialiser(func.root.body)
    text = _node(
        "func", _node("params", *map(writer.declare, func.buffers)), _attrs(func.attrs), writer.definition(func.root)
    )
    return hashlib.sha256(text.encode()).hexdigest()


def stated_read_order(definition: Definition) -> tuple[Buffer, ...]:
    """Return a block's reads in their declared order, or nothing if that is their order of appearance anyway."""
    if not definition.read_order:
        return ()
    stated = reads(definition)
    return () if stated == reads(replace(definition, read_order=())) else tuple(stated)


def _node(tag: str, *parts: object) -> str:
    return f"({' '.join([tag, *map(str, parts)])})"


def _attrs(attrs: Attrs) -> str:
    return json.dumps(dict(attrs), sort_keys=True)


class _Serialiser:
    """Writes S-expressions in which variables and buffers are numbered as they are declared."""

    def __init__(self, body: Body) -> None:
        self.numbers: dict[Var | Buffer, int] = {}
        self.count = 0
        stored = dict.fromkeys(stmt.buffer for stmt in walk(body) if isinstance(stmt, Store))
        self.first_store = {buffer: position for position, buffer in enumerate(stored)}

    def bind(self, thing: Var | Buffer) -> int:
        self.count += 1
        self.numbers[thing] = self.count
        return self.count

    def name(self, thing: Var | Buffer) -> str:
        values = f":{thing.lo}:{thing.hi}:{thing.step}" if isinstance(thing, Size) and thing.has_range else ""
        return f"%{self.numbers.get(thing) or self.bind(thing)}{values}"

    def extent(self, extent: int) -> str:
        return self.expr(extent.size) if isinstance(extent, Symbolic) else str(extent)

    def declare(self, buffer: Buffer) -> str:
        self.bind(buffer)
        return _node(
            "scalar" if buffer.scalar else "buffer",
            buffer.dtype,
            json.dumps(buffer.scope),
            _node("shape", *map(self.extent, buffer.shape)),
            _node("strides", *map(self.extent, buffer.strides or ())),
            self.region(buffer.window) if buffer.window else "()",
            *map(self.expr, buffer.sizes or ()),
        )

    def region(self, region: Region) -> str:
        return _node(
            "region", self.name(region.buffer), *map(self.expr, region.starts), *map(self.extent, region.sizes)
        )

    def definition(self, definition: Definition) -> str:
        axes = []
        for axis in definition.axes:
            axes.append(_node("reduce" if axis.reduce else "spatial", self.extent(axis.var.extent)))
            self.bind(axis.var)
        allocs = sorted(definition.allocs, key=lambda buffer: self.first_store.get(buffer, len(self.first_store)))
        return _node(
            "definition",
            _node("axes", *axes),
            _node("buffers", *map(self.declare, [*allocs, *definition.views])),
            _node("reads", *map(self.name, () if definition.declared else stated_read_order(definition))),
            _node("declared", *(_node("side", *map(self.region, side)) for side in definition.declared or ())),
            _attrs(definition.attrs),
            self.body(definition.init),
            self.body(definition.body),
        )

    def body(self, body: Body) -> str:
        return _node("body", *map(self.stmt, body))

    def stmt(self, stmt: Stmt) -> str:
        match stmt:
            case For():
                extent = self.extent(stmt.extent)
                self.bind(stmt.var)
                return _node(
                    "for", extent, stmt.kind, json.dumps(stmt.thread), _attrs(stmt.attrs), self.body(stmt.body)
                )
            case Block():
                bindings = _node("bindings", *map(self.expr, stmt.bindings))
                guard = _node("guard", *map(self.expr, ops.conjuncts(ops.all_of(stmt.guard))))
                return _node("block", bindings, guard, self.definition(stmt.definition))
            case Store():
                return _node("store", self.name(stmt.buffer), *map(self.expr, stmt.indices), self.expr(stmt.value))
            case If():
                return _node("if", self.expr(stmt.condition), self.body(stmt.body), self.body(stmt.orelse))
            case Evaluate():
                return _node("evaluate", self.expr(stmt.value))

    def expr(self, expr: Expr | Handle | str) -> str:
        match expr:
            case Index(atom=Opaque(Op("at_most", (length, _)))):
                return self.expr(length)
            case Index():
                return _node("index", expr.const, *sorted([f"{c}*{self.atom(atom)}" for atom, c in expr.terms]))
            case Const():
                return _node("const", expr.dtype, expr.value.hex() if isinstance(expr.value, float) else expr.value)
            case Load():
                return _node("load", self.name(expr.buffer), *map(self.expr, expr.indices))
            case Op() if expr.name in _MIRRORED:
                return _node(_MIRRORED[expr.name], expr.dtype, *map(self.expr, reversed(expr.args)))
            case Op():
                return _node(expr.name, expr.dtype, *map(self.expr, expr.args))
            case Extern():
                return _node("extern", json.dumps([expr.name, expr.dtype]), *map(self.expr, expr.args))
            case Handle():
                return _node("handle", self.name(expr.buffer), json.dumps(expr.suffix))
            case str():
                return json.dumps(expr)

    def atom(self, atom: Atom) -> str:
        if isinstance(atom, Digit):
            return _node("digit", self.expr(atom.source), atom.divisor, atom.modulus or 0)
        return self.name(atom) if isinstance(atom, Var) else self.expr(atom.expr)
