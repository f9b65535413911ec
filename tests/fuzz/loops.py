"""Random programs as one would write them for Numba: plain loops, ragged rows, scans, scatters and early exits."""

import re
from math import prod

from tests.fuzz.programs import MAX_VALUE, SIZES, Program, Tensor

KINDS = ["range"] * 6 + ["T.parallel", "T.vectorized", "T.unroll"]
LARGEST = 5  # of a term, so that no sum or recurrence grows past what is exact
MAX_DEPTH = 3


def indented(lines):
    return [f"    {line}" for line in lines]


class LoopProgram(Program):
    def __init__(self, rng):
        self.count = 0
        super().__init__(rng)

    def stages(self):
        kinds = [self.ragged, self.plain_nest, self.plain_scan, self.scatter, self.free_form]
        self.chosen = self.rng.choices(
            [*kinds, self.elementwise, self.reduction], [3, 3, 2, 2, 4, 1, 1], k=self.rng.randint(1, 2)
        )
        return self.chosen

    def fresh(self, stem):
        self.count += 1
        return f"{stem}{self.count}"

    def term(self, axes, is_short=False):
        source = self.source()
        value, bound = (
            (self.load(source, axes), source.bound) if is_short else self.value(source, axes, MAX_VALUE >> 12)
        )
        return value if bound <= LARGEST else f"T.max(T.min({value}, {LARGEST}), -{LARGEST})"

    def integers(self, name, shape):
        """A parameter that steers the loops. `arguments` fills it by its name."""
        self.steering.append(Tensor(name, shape, self.rng.choice(["int32", "int32", "int64"]), is_param=True))
        return self.steering[-1]

    def output(self, *shape):
        return self.tensor(shape, bound=MAX_VALUE >> 5, is_param=True)

    def span(self, axes):
        """The arguments of a range that varies, and the number that its values stay below."""
        rng, (outer, rows) = self.rng, self.rng.choice(list(axes.items()))
        extent, kind = rng.choice(SIZES[1:11]), rng.choice(["row", "row", "length", "scalar", "triangle", "window"])
        if kind == "row":
            extent = rng.choice([extent, 3 * rows + 1, 70])
            pointers = self.integers(self.fresh(f"ROWS{extent:d}_"), (rows + 1,))
            return f"{pointers[[outer]]}, {pointers[[f'{outer} + 1']]}", extent
        if kind == "triangle":
            return rng.choice([f"{outer} + 1", f"{outer}, {rows}", f"{outer}, -1, -1", f"0, {outer}, 2"]), rows
        shape = () if kind == "scalar" else (rows,)
        stop = self.integers(self.fresh(f"UPTO{extent}_"), shape)[[outer][: len(shape)]]
        if kind == "window":
            return f"{self.integers(self.fresh(f'UPTO{extent}_'), (1,))[['0']]}, {stop}", extent
        return rng.choice([stop, stop, f"{stop} - 2", f"1, {stop}", f"{stop} - 1, -1, -1", f"0, {stop}, 3"]), extent

    def ragged(self):
        """A sum, or a store for each entry, over rows whose lengths vary. It may have blocks."""
        rng, axes = self.rng, {"i": self.rng.choice(SIZES)}
        span, axes["p"] = self.span(axes)
        axes |= {"j": rng.choice(SIZES)} if rng.random() < 0.6 else {}
        reduces = rng.random() < 0.75
        kept = {name: extent for name, extent in axes.items() if name != ("p" if reduces else "i")}
        term = self.term(axes)
        out, has_blocks = self.output(*kept.values()), rng.random() < 0.6

        def nest(name, own, line):
            if has_blocks:
                kinds = {axis: "spatial" if axis in kept else "reduce" for axis in own}
                head = [f"{axis} = T.axis.{kinds[axis]}({extent}, l{axis})" for axis, extent in own.items()]
                lines = [f'with T.block("{name}"):', *indented([*head, line])]
            else:
                lines = [f"{', '.join(own)} = {', '.join('l' + axis for axis in own)}", line]
            return [f"for lj in {rng.choice(KINDS)}({axes['j']}):", *indented(lines)] if "j" in axes else lines

        init = nest(f"{out.name}_init", kept, f"{out[kept]} = 0") if reduces and rng.random() < 0.8 else []
        span = re.sub(r"\bi\b", "li", span)
        terms = [f"for lp in {rng.choice(KINDS)}({span}):", *indented(nest(out.name, axes, f"{out[kept]} += {term}"))]
        self.lines += [f"for li in {rng.choice(KINDS)}({axes['i']}):", *indented([*init, *terms])]

    def plain_nest(self):
        """A reduction without blocks: into a name, a buffer of rank 0, or the output after an init."""
        rng = self.rng
        spatial, reduced = self.reduction_axes(self.source())
        spatial = spatial or {"i0": 3}
        term = self.term(spatial | reduced)
        out = self.tensor(tuple(spatial.values()), bound=2 * LARGEST * prod(reduced.values()) + 2)
        out.is_param, name = rng.random() < 0.3, self.fresh("acc")
        total, lines = rng.choice(
            [(name, []), (f"{name}[()]", [f'{name} = T.alloc_buffer((), "{self.dtype}")']), (out[spatial], [])]
        )
        update = rng.choice([f"{total} += {term}", f"{total} -= {term}", f"{total} = T.max({total}, {term})"])
        lines += [f"{total} = {rng.choice([0, 1])}", *self.loops(reduced, [update])]
        lines += [f"{out[spatial]} = {total} * 2"] if total != out[spatial] or rng.random() < 0.3 else []
        self.lines += self.loops(spatial, lines)

    def plain_scan(self):
        rng, rows, columns = self.rng, *self.shape(2)
        axes = {"i": rows, "j": columns}
        term, name = self.term(axes), self.fresh("acc")
        out = self.tensor((rows, columns), bound=LARGEST * (rows + columns) + 1, is_param=True)
        step = rng.choice(["{} + ({})", "{} + ({})", "T.max({}, {})", "({1}) - {0}"]).format
        if rng.random() < 0.5:
            span = rng.choice([columns, f"{columns - 1}, -1, -1"])
            body = [f"{name} = {step(name, term)}", f"{out[axes]} = {name}"][:: rng.choice([1, 1, -1])]
            self.lines += self.loops({"i": rows}, [f"{name} = 0", f"for j in range({span}):", *indented(body)])
        else:
            axis, before = rng.choice([("i", out[["i - 1", "j"]]), ("j", out[["i", "j - 1"]])])
            previous = f"T.if_then_else({axis} > 0, {before}, T.{self.dtype}(0))"
            self.lines += self.loops(axes, [f"{out[axes]} = {step(previous, term)}"])

    def scatter(self):
        rng, axes = self.rng, {"i": self.rng.choice([*SIZES, 150])}
        bins = rng.choice(SIZES)
        labels = self.integers(self.fresh(f"UPTO{bins - 1:d}_"), (axes["i"],))
        row = {"j": rng.choice(SIZES)} if rng.random() < 0.5 else {}
        term = self.term(axes | row)
        out = self.output(bins, *row.values())
        self.lines += self.loops({"b": bins} | row, [f"{out[['b', *row]]} = 0"]) if rng.random() < 0.7 else []
        at = out[[labels[["i"]], *row]]
        update = rng.choice([f"{at} += {term}", f"{at} += 1", f"{at} = T.max({at}, {term})", f"{at} = {term}"])
        if rng.random() < 0.4:
            self.block(out.name, row, axes, [update])
        else:
            self.lines += self.loops(axes | row, [update])

    def loops(self, axes, body):
        for name, extent in reversed(axes.items()):
            body = [f"for {name} in {self.rng.choice(KINDS)}({extent}):", *indented(body)]
        return body

    def free_form(self):
        """Rows of statements of every kind, nested at random."""
        axes = {"i": self.rng.choice(SIZES[:9])}
        out = Tensor("OUT", (axes["i"], self.rng.choice(SIZES)), self.dtype)
        lines = self.loops(axes, self.statements(out, axes, [], 0))
        name = self.output(*out.shape).name  # Made last, so that no term reads it and grows.
        self.lines += [line.replace("OUT[", f"{name}[") for line in lines]

    def statements(self, out, axes, names, depth):
        """A suite that ends in a store. `names` are those of outer scopes that it may read and assign."""
        rng, names, lines = self.rng, list(names), []

        def operand():
            return rng.choice(names) if names and rng.random() < 0.5 else f"({self.term(axes, True)})"

        def small(value):
            return f"T.max(T.min({value}, {LARGEST}), -{LARGEST})"

        def condition():
            on_index = f"{rng.choice(list(axes))} {rng.choice(['% 2 == 0', '< 3', '>= 1'])}"
            return (
                f"{operand()} {rng.choice(['<', '>=', '!='])} {rng.randint(-1, 2)}" if rng.random() < 0.8 else on_index
            )

        def inner(more=None):
            return indented(self.statements(out, axes | (more or {}), names, depth + 1))

        kinds = ["name", "assign", "swap", "jump", *(["if", "for", "while"] * 2 if depth < MAX_DEPTH else [])]
        for kind in rng.choices(kinds, k=rng.randint(0, 2) if depth else rng.randint(2, 3)):
            name = self.fresh("v")
            if kind == "name" or not names:
                lines.append(f"{name} = {rng.choice(['0', '1', operand()])}")
                names.append(name)
            elif kind == "assign":
                name = rng.choice(names)
                lines.append(
                    rng.choice([f"{name} += {self.term(axes, True)}", f"{name} = {small(f'{name} - {operand()}')}"])
                )
            elif kind == "swap":
                a, b = rng.choices(names, k=2)
                lines.append(f"{a}, {b} = {b}, {small(f'{a} + {b}')}")
            elif kind == "jump":
                lines += [
                    f"if {condition()}:",
                    f"    {rng.choice(['break', 'continue'] if len(axes) > 1 else ['continue'])}",
                ]
            elif kind == "if":
                lines += [f"if {condition()}:", *inner(), *(["else:", *inner()] if rng.random() < 0.4 else [])]
            elif kind == "for":
                span, extent = self.span(axes) if rng.random() < 0.6 else (rng.choice(SIZES[:8]),) * 2
                lines += [f"for {name} in {rng.choice(KINDS)}({span}):", *inner({name: extent})]
            else:
                extent = rng.choice(SIZES[:7])
                test = f"{name} < {extent - 1}" + (f" and {condition()}" if rng.random() < 0.5 else "")
                head = (
                    [f"while {test}:"]
                    if rng.random() < 0.7
                    else ["while True:", f"    if not ({test}):", "        break"]
                )
                lines += [f"{name} = -1", *head, f"    {name} += 1", *inner({name: extent})]
        column = f"{rng.choice(list(axes))} % {out.shape[1]}"
        return [*lines, f"{out[['i', column]]} {rng.choice(['=', '+=', '+='])} {small(rng.choice(names or ['1']))}"]
