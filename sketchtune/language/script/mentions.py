"""What a statement's syntax says of the names that it reads, assigns and stores to, before the statement is read."""

import ast
from dataclasses import dataclass, field

from sketchtune.language.script import names as T
from sketchtune.language.script.interpreter import PREFIXES


@dataclass
class Mentions:
    """The names in a statement."""

    read: list[str] = field(default_factory=list)
    rebound: set[str] = field(default_factory=set)
    stored: set[str] = field(default_factory=set)  # "" for a buffer that is not given by its name


def mentions(stmt: ast.stmt) -> Mentions:
    found = Mentions()
    for node in ast.walk(stmt):
        match node:
            case ast.Name(name, ast.Store()):
                found.rebound.add(name)
            case ast.Name(name) | ast.AugAssign(ast.Name(name)):
                found.read.append(name)
            case ast.Subscript(owner, _, ast.Store()):
                found.stored.add(getattr(owner, "id", ""))
            case ast.Attribute(attr="store" | "buffer_store" | "vstore"):
                found.stored.add("")
            case ast.Expr() if _may_call_macro(node):
                found.stored.add("")
    return found


def stores_last(stmt: ast.stmt) -> bool:
    """Whether a statement reads all that it needs before it stores. A tuple's later targets are found after a store."""
    if isinstance(stmt, ast.Assign):
        return not isinstance(stmt.targets[0], ast.Tuple | ast.List)
    return isinstance(stmt, ast.AugAssign | ast.Expr) and not _may_call_macro(stmt)


def _may_call_macro(stmt: ast.stmt) -> bool:
    match stmt:
        case ast.Expr(ast.Call(ast.Attribute(owner, name))):
            return name not in T.__all__ and getattr(owner, "id", None) not in PREFIXES
    return isinstance(stmt, ast.Expr) and isinstance(stmt.value, ast.Call)
