"""What a statement's syntax says of the names that it reads, assigns and stores to, before the statement is read."""

import ast
from dataclasses import dataclass, field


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
            case ast.Attribute(attr="store"):
                found.stored.add("")
    return found


def stores_last(stmt: ast.stmt) -> bool:
    """Whether a statement reads all that it needs before it stores. A tuple's later targets are found after a store."""
    if isinstance(stmt, ast.Assign):
        return not isinstance(stmt.targets[0], ast.Tuple | ast.List)
    return isinstance(stmt, ast.AugAssign | ast.Expr)
