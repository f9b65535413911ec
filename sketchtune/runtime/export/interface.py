"""How C sees an exported kernel: its name, its parameters and its header.

The function's name is checked, and of a parameter's only letters and digits are kept. No other user's text is used.
"""

import ctypes
import re
import textwrap
from collections.abc import Iterable, Sequence

from sketchtune.builder.cuda.expressions import identifier
from sketchtune.errors import Error
from sketchtune.ir import dtypes, polynomials
from sketchtune.ir.index import Size
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.sizes import real_shape, size_variables
from sketchtune.ir.spelling import Namer
from sketchtune.language.func import PrimFunc
from sketchtune.runtime.bound import Bound
from sketchtune.runtime.parameter import Parameter

C_TYPES = {"bool": "bool", "float32": "float", "float64": "double"} | dict.fromkeys(dtypes.HALVES, "uint16_t")
C_TYPES |= {dtype: f"{dtype}_t" for dtype in dtypes.INTEGERS}

_KEYWORDS = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char class co_await co_return co_yield compl
    concept const const_cast consteval constexpr constinit continue decltype default delete do double dynamic_cast else
    enum explicit export extern false float for friend goto if inline int long mutable namespace new noexcept not not_eq
    nullptr operator or or_eq private protected public register reinterpret_cast requires restrict return short signed
    sizeof static static_assert static_cast struct switch template this thread_local throw true try typedef typeid
    typename typeof typeof_unqual union unsigned using virtual void volatile while xor xor_eq
"""
# Besides the keywords of C and C++: what compilers and the standard headers define or reserve, and our own names.
_RESERVED = re.compile(
    "|".join(_KEYWORDS.split())
    + r"|main|std|llvm|linux|unix|assert|NULL|EOF|FILE|(u?int|w?char|s?size|ptrdiff)\w*_t|U?INT\w*_(MIN|MAX|C)"
    + r"|(?i:sketchtune_)\w*"
)


class Interface:
    def __init__(self, name: str, func: PrimFunc, bound: Bound) -> None:
        check_name(name)
        self.name = name
        self.bound = bound
        self.parameters = [Parameter(func, position) for position in range(len(func.params))]
        self.passed = [parameter for parameter in self.parameters if parameter.position not in bound.memory]
        sizes = size_variables(func.original)
        names = c_names([*(parameter.name for parameter in self.passed), *(size.name for size in sizes)])
        self.names = dict(zip((parameter.position for parameter in self.passed), names))
        self.sizes = dict(zip(sizes, names[len(self.passed) :]))  # They follow the parameters.
        renamed = Rewrite({size: Size(name, size.lo, size.hi).index for size, name in self.sizes.items()})
        self._shapes = [", ".join(map(polynomials.spelt, renamed.indices(real_shape(b)))) for b in func.buffers]

    def prototype(self, suffix: str = "", *extra: str) -> str:
        declarations = [*map(self._declaration, self.passed), *(f"int64_t {n}" for n in self.sizes.values()), *extra]
        return f"int {self.name}{suffix}({', '.join(declarations) or 'void'})"

    def header(self, paragraphs: Sequence[str], alignments: Sequence[int], declarations: Sequence[str]) -> str:
        """Write the C header. Its comment lists the parameters with their `alignments`, and then the `paragraphs`."""
        rows = [f"{self.names[p.position]}: {self._described(p, alignments[p.position])}" for p in self.passed]
        rows += [f"{name}: a size, {described_range(size.values)}" for size, name in self.sizes.items()]
        layout = "Arrays are row-major and dense unless strides are given. One that is written must overlap no other."
        layout += " Elements of an output that the program does not write keep their values."
        return header_text(self.name, rows, (layout, *paragraphs), declarations)

    def _described(self, parameter: Parameter, alignment: int) -> str:
        if parameter.is_scalar:
            return f"{parameter.dtype}"
        role = "updated in place" if parameter.role == "inplace" else parameter.role
        strides = f", strides of {list(parameter.strides)} bytes" if parameter.declares_strides else ""
        return f"{role}, {parameter.dtype}[{self._shapes[parameter.position]}]{strides}, aligned to {alignment} bytes"

    def _declaration(self, parameter: Parameter) -> str:
        element, name = C_TYPES[parameter.dtype.name], self.names[parameter.position]
        if parameter.is_scalar:
            return f"{element} {name}"
        return f"{element} *{name}" if parameter.is_written else f"const {element} *{name}"


def c_names(names: Iterable[str]) -> list[str]:
    """Make distinct identifiers of names. A final underscore keeps each apart from every keyword and macro."""
    namer = Namer()
    return [f"{namer.fresh(identifier(name))}_" for name in names]


def header_text(name: str, rows: Sequence[str], paragraphs: Sequence[str], declarations: Sequence[str]) -> str:
    """Write a header whose comment has a row for each parameter, and then the paragraphs."""
    comment = [f"{name}, generated by sketchtune.", "", *(f"  {row}" for row in rows)]
    for paragraph in paragraphs:
        comment += ["", *textwrap.wrap(paragraph, 100)]
    guard = f"SKETCHTUNE_EXPORTED_{name}"
    parts = [
        f"#ifndef {guard}\n#define {guard}",
        "#include <stdbool.h>\n#include <stdint.h>",
        '#ifdef __cplusplus\nextern "C" {\n#endif',
        "\n".join(["/*", *(f" * {line}".rstrip() for line in comment), " */", *declarations]),
        "#ifdef __cplusplus\n}\n#endif",
        "#endif\n",
    ]
    return "\n\n".join(parts)


def described_range(values: range) -> str:
    lo, hi = sorted((values[0], values[-1]))
    return f"{lo} to {hi}" + f" in steps of {abs(values.step)}" * (abs(values.step) > 1)


def check_name(name: object) -> None:
    if not isinstance(name, str) or not re.fullmatch("[A-Za-z][A-Za-z0-9_]*", name):
        reason = "is not a letter followed by letters, digits and underscores"
    elif _RESERVED.fullmatch(name):
        reason = "is reserved"
    elif hasattr(ctypes.CDLL(None), name):  # such as `exp` or `select`, which it would replace in the whole program
        reason = "is taken by the C library"
    else:
        return
    raise Error(f"{name!r} cannot name a C function, since it {reason}; give another name, such as 'my_kernel'")
