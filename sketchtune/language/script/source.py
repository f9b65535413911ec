"""A script's text and syntax tree, and errors that point into it."""

import ast
import re
from importlib.util import decode_source

from sketchtune.errors import Error, ParseError
from sketchtune.ir import limits

_SHOWN = 100  # characters of a long line on each side of the caret
_GENERIC = re.compile(r"^([ \t]*def +\w+)(\[[\w, ]*\])(?=\()", re.MULTILINE)


class Source:
    def __init__(self, text: str | bytes, filename: str, first_line: int = 1) -> None:
        self.filename = filename
        if len(text) > limits.SOURCE_BYTES:
            raise ParseError(f"{filename}: the text is past the limit of {limits.SOURCE_BYTES:,} bytes; split it up")
        try:
            text = decode_source(text) if isinstance(text, bytes) else text.removeprefix("\ufeff")
        except (SyntaxError, UnicodeError) as error:
            raise ParseError(f"{filename}: the file is not UTF-8 text ({error}); save it as UTF-8") from None
        # TVM prints sizes as type parameters, `def f[n](...)`, which only newer Pythons read.
        self.type_parameters = {name for names in _GENERIC.findall(text) for name in re.findall(r"\w+", names[1])}
        text = _GENERIC.sub(lambda found: found[1] + " " * len(found[2]), text)
        self.lines = re.split(r"\r\n|\r|\n", text)
        code = next((line for line in self.lines if line.strip() and not line.lstrip().startswith("#")), "")
        indented = code.startswith((" ", "\t"))
        if indented:  # a paste, or a nested function. Dedenting would trip over its strings and comments.
            self.lines.insert(0, "if True:")
        self.shift = first_line - 1 - indented
        try:
            body = ast.parse("\n".join(self.lines), filename).body
        except SyntaxError as error:
            raise self._pointing(error.msg, error.lineno or 1, (error.offset or 1) - 1, 1) from None
        except (RecursionError, MemoryError):
            raise ParseError(f"{filename}: the text is nested too deeply for Python's parser; split it up") from None
        except ValueError as error:
            raise ParseError(f"{filename}: this is not Python text: {error}") from None
        self.body = [*body[0].body, *body[1:]] if indented and isinstance(body[0], ast.If) else body

    def error(self, node: ast.stmt | ast.expr | ast.arg, cause: str | Exception) -> ParseError:
        """Make a `ParseError` that points at `node`, from a message or from an exception raised while it was read."""
        if isinstance(cause, ParseError):
            return cause
        message = str(cause) if isinstance(cause, str | Error) else f"{type(cause).__name__}: {cause}"
        line = self.lines[node.lineno - 1].encode()  # `ast` counts bytes
        start = len(line[: node.col_offset].decode())
        end = len(line[: node.end_col_offset if node.end_lineno == node.lineno else None].decode())
        return self._pointing(message, node.lineno, start, end - start)

    def _pointing(self, message: str, number: int, column: int, width: int) -> ParseError:
        line = self.lines[min(number, len(self.lines)) - 1].replace("\t", " ")
        first = max(min(len(line) - len(line.lstrip()), column), column - _SHOWN)
        carets = " " * (column - first) + "^" * min(max(width, 1), _SHOWN)
        place = f"{self.filename}:{number + self.shift}:{column + 1}"
        return ParseError(f"{place}: {message}\n    {line[first : column + _SHOWN]}\n    {carets}")
