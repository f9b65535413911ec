"""The statements that TVM's printers have written in several ways, rewritten to one before they are read.

with T.attr(...): body                      ->  T.attr(...); body
with T.allocate(...) as p: body             ->  p = T.allocate(...); body
x = T.float32(); with T.let(x, v): body     ->  x = v; body
tx = T.launch_thread("threadIdx.x", n); ... ->  for tx in T.launch_thread("threadIdx.x", n): ...
T.break_loop()                              ->  break
"""

import ast
from typing import TypeVar

from sketchtune.ir.dtypes import DTYPES

Node = TypeVar("Node", bound=ast.AST)

# What `with` may hold for the sake of a scope alone.
_SCOPED = ("attr", "hint", "Assert", "realize", "allocate", "allocate_const", "decl_buffer", "let", "LetStmt", "Bind")
_JUMPS = {"break_loop": ast.Break, "Break": ast.Break, "continue_loop": ast.Continue, "Continue": ast.Continue}


def make_plain(function: ast.FunctionDef) -> None:
    bound = {name.id for node in ast.walk(function) for name, _ in let_bindings(node)}
    match function.body[-1] if function.body else None:
        case ast.Return(None | ast.Constant(0 | None)):
            function.body.pop()
    stack: list[ast.stmt] = [function]
    while stack:
        owner = stack.pop()
        for suite in (getattr(owner, side, []) for side in ("body", "orelse")):
            suite[:] = _plain(suite, bound)
            stack += suite


def let_bindings(node: ast.AST) -> list[tuple[ast.Name, ast.expr]]:
    """The names that a call gives values to, which an earlier line declared: `T.Let(body, where={x: value})`."""
    match node:
        case ast.Call(ast.Attribute(attr="let"), [ast.Name() as name, value, *_]):
            return [(name, value)]
        case ast.Call(
            ast.Attribute(attr="LetStmt" | "Bind" | "bind"), [value], [ast.keyword("var", ast.Name() as name)]
        ):
            return [(name, value)]
        case ast.Call(ast.Attribute(attr="Let"), [_], [ast.keyword("where", ast.Dict(keys, values))]):
            return [(key, value) for key, value in zip(keys, values) if isinstance(key, ast.Name)]
    return []


def _plain(suite: list[ast.stmt], bound: set[str]) -> list[ast.stmt]:
    done: list[ast.stmt] = []
    pending = suite[::-1]
    while pending:
        match stmt := pending.pop():
            case ast.With([first, *others], body) if others:
                pending.append(_at(stmt, ast.With([first], [_at(stmt, ast.With(others, body))])))
            case ast.With([ast.withitem(ast.Call(ast.Attribute(attr="launch_thread")) as call, target)], body):
                done.append(_thread_loop(stmt, target, call, body))
            case ast.With([ast.withitem(ast.Call(ast.Attribute(attr=name)) as call, target)], body) if name in _SCOPED:
                pending += [*reversed(body), _at(stmt, ast.Assign([target], call) if target else ast.Expr(call))]
            case ast.Expr(ast.Call(ast.Attribute(attr="launch_thread")) as call):
                return [*done, _thread_loop(stmt, None, call, pending[::-1])]
            case ast.Assign([target], ast.Call(ast.Attribute(attr="launch_thread")) as call):
                return [*done, _thread_loop(stmt, target, call, pending[::-1])]
            case ast.Expr(ast.Call(ast.Attribute(attr=name), [])) if name in _JUMPS:
                done.append(_at(stmt, _JUMPS[name]()))
            case ast.Expr(call) if pairs := let_bindings(call):
                done += [_at(stmt, ast.Assign([_target(name)], value)) for name, value in pairs]
            case ast.Assign([ast.Name(name)], ast.Call(ast.Attribute(attr=kind), args)) if name in bound and (
                kind == "var" or (kind in DTYPES and not args)
            ):
                pass
            case _:
                done.append(stmt)
    return done


def _thread_loop(stmt: ast.stmt, target: ast.expr | None, call: ast.Call, body: list[ast.stmt]) -> ast.For:
    """Without a target, the loop takes over the name that `T.env_thread` declared."""
    thread = call.args[0] if call.args and isinstance(call.args[0], ast.Name) else _at(call, ast.Name("_"))
    return _at(stmt, ast.For(target or _target(thread), call, body, []))


def _target(name: ast.Name) -> ast.Name:
    return _at(name, ast.Name(name.id, ast.Store()))


def _at(old: ast.AST, new: Node) -> Node:
    return ast.copy_location(new, old)
