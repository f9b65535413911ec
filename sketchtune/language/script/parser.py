"""Reading TVMScript: finding the function in a text, a file or a running program, and the constants around it."""

import ast
import inspect
from collections import ChainMap
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import FrameType
from typing import Any

from sketchtune.errors import Error, ParseError
from sketchtune.ir.function import Function
from sketchtune.language.script import names as T
from sketchtune.language.script.forms import Macro, SizeVariable
from sketchtune.language.script.interpreter import PREFIXES, Interpreter, Unknown
from sketchtune.language.script.plain_syntax import make_plain
from sketchtune.language.script.source import Source
from sketchtune.language.script.statements import read_function

_Path = tuple[ast.FunctionDef | ast.ClassDef, ...]  # a function, after the classes and functions around it


def read_text(text: str | bytes, name: str | None, filename: str) -> Function:
    if not isinstance(text, str | bytes):
        raise Error(f"parse takes TVMScript as a str or bytes, not a {type(text).__name__}; for a file, pass its text")
    source = Source(text, filename)
    path = _choose(list(_functions(source.body, ())), name, filename)
    constants: dict[str, Any] = {name: SizeVariable() for name in source.type_parameters}
    interpreter = Interpreter(source, constants, trusted=False)
    for body, inner in zip([source.body, *(scope.body for scope in path)], path):
        for stmt in body:
            if stmt.lineno < inner.lineno and not isinstance(stmt, ast.ClassDef):
                _note_constants(stmt, interpreter, constants)
        if isinstance(inner, ast.FunctionDef) and inner is not path[-1]:
            constants |= {arg.arg: Unknown(arg.lineno) for arg in ast.walk(inner.args) if isinstance(arg, ast.arg)}
    assert isinstance(path[-1], ast.FunctionDef)
    make_plain(path[-1])
    return read_function(path[-1], lambda: Interpreter(source, constants, trusted=False))


def parse_function(function: Callable[..., Any], caller: FrameType | None) -> Function:
    """Parse a Python function's source, with the constants and helpers that are in scope around it."""
    found = parse_macro(function, caller)
    return read_function(found.definition, lambda: Interpreter(found.source, found.outside, trusted=True))


def parse_macro(function: Callable[..., Any], caller: FrameType | None) -> Macro:
    """Find a Python function's syntax tree, and the names that are in scope around it."""
    if not inspect.isfunction(function) or function.__name__ == "<lambda>":
        raise Error("@T.prim_func decorates a function made by `def`")
    try:
        lines, first_line = inspect.getsourcelines(function)
    except OSError:
        raise Error(
            f"Python kept no source for {function.__name__}; define it in a file or a notebook, or use parse(text)"
        ) from None
    source = Source("".join(lines), function.__code__.co_filename, first_line)
    # A name that only an annotation uses is in no closure, so the frames around the definition are searched too.
    scopes: list[dict[str, Any]] = [{}]
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with suppress(ValueError):  # not assigned yet
            scopes[0][name] = cell.cell_contents
    while caller and caller.f_code.co_name in function.__qualname__.split("."):
        scopes.append(dict(caller.f_locals))
        caller = caller.f_back
    assert isinstance(source.body[0], ast.FunctionDef)
    make_plain(source.body[0])
    return Macro(source.body[0], source, ChainMap(*scopes, function.__globals__))


def _functions(body: list[ast.stmt], around: _Path) -> Iterator[_Path]:
    stack: list[ast.AST] = list(reversed(body))
    while stack:
        if isinstance(node := stack.pop(), ast.FunctionDef | ast.ClassDef):
            yield from [(*around, node)] if isinstance(node, ast.FunctionDef) else []
            yield from _functions(node.body, (*around, node))
        else:
            stack += reversed([child for child in ast.iter_child_nodes(node) if not isinstance(child, ast.expr)])


def _decorations(node: ast.FunctionDef | ast.ClassDef) -> set[object]:
    """The names and keywords in the decorators."""
    parts = (part for decorator in node.decorator_list for part in ast.walk(decorator))
    return {getattr(part, field, None) for part in parts for field in ("attr", "id", "arg")}


def _choose(paths: list[_Path], name: str | None, filename: str) -> _Path:
    every = {".".join(scope.name for scope in path): path for path in paths}
    programs = {full: path for full, path in every.items() if "prim_func" in _decorations(path[-1])} or every
    wanted = name or "main"
    found = (
        [wanted] if name in every else [full for full in (every if name else programs) if full.split(".")[-1] == wanted]
    )
    if name is None and len(programs) == 1:
        found = list(programs)
    if len(found) == 1 and "function" in _decorations(every[found[0]][-1]):
        raise ParseError(f"{filename}: {found[0]} is a Relax function; only one under @T.prim_func can be read")
    if len(found) == 1:
        return every[found[0]]
    if not programs:
        raise ParseError(f"{filename}: there is no function in it; a program starts with @T.prim_func and `def`")
    problem = f"there is no function named {name}" if name and not found else "there are several functions"
    raise ParseError(f"{filename}: {problem}; name one of {', '.join(found or programs)}")


def _note_constants(stmt: ast.stmt, interpreter: Interpreter, constants: dict[str, Any]) -> None:
    """Record the names that a statement outside the function assigns: plain constants by value, others as `Unknown`."""
    if isinstance(stmt, ast.Import | ast.ImportFrom):
        constants |= {alias.asname: T for alias in stmt.names if alias.asname and alias.name.split(".")[-1] in PREFIXES}
        return
    if isinstance(stmt, ast.FunctionDef):
        make_plain(stmt)
        is_macro = not _decorations(stmt).isdisjoint(("macro", "inline")) and "hygienic" not in _decorations(stmt)
        constants[stmt.name] = Macro(stmt, interpreter.source, constants) if is_macro else Unknown(stmt.lineno)
        return
    known: dict[str, Any] = {}
    with suppress(Error):  # it matters only if the function uses the name
        if isinstance(stmt, ast.Assign | ast.AnnAssign) and stmt.value:
            value = interpreter.value(stmt.value)
            for target in stmt.targets if isinstance(stmt, ast.Assign) else [stmt.target]:
                known |= {name.id: item for name, item in interpreter.unpack(target, value)}
    for node in ast.walk(stmt):
        match node:
            case ast.Name(name, ast.Store()):
                constants[name] = known.get(name, Unknown(node.lineno))
            case ast.Subscript(ast.Name(name), _, ast.Store() | ast.Del()) | ast.Attribute(ast.Name(name)):
                if isinstance(constants.get(name), list | dict):  # `shape[0] = 4` and `shape.append(4)` change it
                    constants[name] = Unknown(node.lineno)
