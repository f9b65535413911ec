"""Random programs, as TVMScript. Their values stay small integers, so every order of evaluation is exact."""

import re
from dataclasses import dataclass
from math import prod

import numpy as np

SIZES = (1, 2, 3, 4, 5, 7, 8, 9, 12, 13, 16, 17, 24, 35)
MAX_POINTS = 6000
MAX_VALUE = 1 << 22


@dataclass
class Tensor:
    name: str
    shape: tuple
    dtype: str
    bound: int = 3
    is_param: bool = False
    is_read: bool = False

    def __getitem__(self, indices):
        return f"{self.name}[{', '.join(indices) or '()'}]"


class Program:
    def __init__(self, rng):
        self.rng = rng
        self.dtype = rng.choice(["float32", "float32", "float32", "int32", "float64", "int64"])
        self.tensors, self.lines = [], []
        self.steering = []  # integer parameters that only indices and loops use
        for _ in range(rng.randint(1, 2)):
            self.tensor(self.shape(rng.randint(1, 3)), is_param=True)
        for stage in self.stages():
            stage()

    def stages(self):
        kinds = [self.elementwise, self.reduction, self.update, self.scan, self.argmax, self.partial]
        return self.rng.choices(kinds, [10, 7, 1, 0.5, 0.5, 0.5], k=self.rng.randint(1, 4))

    def script(self):
        for tensor in self.tensors:
            tensor.is_param |= not tensor.is_read
        params, head = self.signature([tensor for tensor in self.tensors + self.steering if tensor.is_param])
        allocs = [f'{t.name} = T.alloc_buffer({t.shape}, "{t.dtype}")' for t in self.tensors if not t.is_param]
        return "\n    ".join([f"@T.prim_func\ndef main({', '.join(params)}):", *head, *allocs, *self.lines])

    def signature(self, params):
        """The parameters, and the lines that the body starts with."""
        return [f'{t.name}: T.Buffer({t.shape}, "{t.dtype}")' for t in params], []

    def is_fixed(self, *extents):
        return True

    def shape(self, rank):
        while prod(shape := tuple(self.rng.choices(SIZES, k=rank))) > MAX_POINTS // 8:
            pass
        return shape

    def tensor(self, shape, dtype=None, **fields):
        self.tensors.append(Tensor(f"X{len(self.tensors)}", shape, dtype or self.dtype, **fields))
        return self.tensors[-1]

    def source(self):
        usable = [tensor for tensor in self.tensors if tensor.dtype == self.dtype]
        return usable[-1] if self.rng.random() < 0.7 else self.rng.choice(usable)

    def load(self, tensor, axes, plain=0.7):
        """A load that stays in bounds. `axes` maps names to extents."""
        rng, indices, conditions = self.rng, [], []
        tensor.is_read = True
        free = list(axes)
        for extent in tensor.shape:
            alike = [name for name in free if str(axes[name]) == str(extent)]
            if alike and rng.random() < plain:
                indices.append(alike[0] if rng.random() < 0.8 else rng.choice(alike))
                free.remove(indices[-1])
                continue
            a, b = rng.choices(list(axes) or ["0"], k=2)
            n, m, c = axes.get(a, 1), axes.get(b, 1), rng.randint(1, 3)
            index, lo, hi = rng.choice(
                [
                    (a, 0, n - 1),
                    (f"{a} + {c}", c, n - 1 + c),
                    (f"{a} - {c}", -c, n - 1 - c),
                    (f"{a} * 2 + {b}", 0, 2 * n + m - 3),
                    (f"{a} + {b} - 1", -1, n + m - 3),
                    (f"{n - 1} - {a}", 0, n - 1),
                    (f"({a} - 1) // {c + 1}", -1, n),
                    (f"{a} * {b}", 0, n * m),
                    (str(rng.randrange(extent)), 0, 0),
                ]
            )
            if lo < 0 or hi >= extent or not self.is_fixed(extent, n, m):
                how = rng.random()
                if how < 0.6:
                    conditions += [f"0 <= {index}", f"{index} < {extent}"]
                else:
                    index = f"({index}) % {extent}" if how < 0.8 else f"T.max(0, T.min({index}, {extent - 1}))"
            indices.append(index)
        if tensor.shape and self.tensors[0].bound < 100 and rng.random() < 0.04:
            table = self.load(self.tensors[0], axes)
            indices[0] = f'T.Cast("int32", {table}) % {tensor.shape[0]}'
        value = tensor[indices]
        return f"T.if_then_else({' and '.join(conditions)}, {value}, T.{self.dtype}(0))" if conditions else value

    def value(self, first, axes, room=MAX_VALUE):
        """An expression, and a bound on its size."""
        text, bound = self.load(first, axes, plain=0.9), first.bound
        for _ in range(self.rng.choice([0, 1, 1, 2])):
            other = self.rng.choice([tensor for tensor in self.tensors if tensor.dtype == self.dtype])
            load = self.load(other, axes)
            if bound * other.bound < room and self.rng.random() < 0.5:
                text, bound = f"({text}) * {load}", bound * other.bound
            elif bound + other.bound < room:
                text, bound = f"{text} {self.rng.choice('+-')} {load}", bound + other.bound
        return (text, bound) if bound < room else (f"T.max(T.min({text}, 5), -5)", 5)

    def block(self, name, spatial, reduced, body):
        axes, indent = spatial | reduced, "    " if spatial or reduced else ""
        if axes:
            order = list(axes) if self.rng.random() < 0.8 else self.rng.sample(list(axes), len(axes))
            grid = ", ".join(str(axes[axis]) for axis in order)
            self.lines.append(f"for {', '.join('l' + axis for axis in order)} in T.grid({grid}):")
        head = [f"{a} = T.axis.{'reduce' if a in reduced else 'spatial'}({n}, l{a})" for a, n in axes.items()]
        self.lines += [f'{indent}with T.block("{name}"):', *(f"{indent}    {line}" for line in head + body)]

    def output_axes(self, like):
        shape = list(like.shape)
        if self.rng.random() < 0.15:
            self.rng.shuffle(shape)
        if self.rng.random() < 0.35:
            shape = [max(extent + self.rng.choice([-2, -1, 0, 2]), 1) for extent in shape]
        if self.rng.random() < 0.15:
            shape = self.shape(self.rng.randint(0, 3))
        return {f"i{dim}": extent for dim, extent in enumerate(shape)}

    def reduction_axes(self, source):
        spatial = self.output_axes(source)
        extents = [spatial.pop(self.rng.choice(list(spatial)))] if spatial and self.rng.random() < 0.7 else []
        extents += self.rng.choices(SIZES[:7], k=self.rng.randint(0 if extents else 1, 1))
        if self.rng.random() < 0.3 and prod(spatial.values()) * prod(extents) * 9 < MAX_POINTS:
            spatial["j"] = self.rng.choice(SIZES[:8])
        return spatial, {f"k{dim}": extent for dim, extent in enumerate(extents)}

    def elementwise(self):
        source = self.source()
        axes = self.output_axes(source)
        value, bound = self.value(source, axes)
        out = self.tensor(tuple(axes.values()), bound=bound, is_param=self.rng.random() < 0.1)
        self.block(out.name, axes, {}, [f"{out[axes]} = {value}"])

    def reduction(self):
        """One reduction, or now and then two siblings over the same axes."""
        source = self.source()
        spatial, reduced = self.reduction_axes(source)
        for _ in range(self.rng.choice([1, 1, 1, 2])):
            self.reduce(source, spatial, reduced)

    def reduce(self, source, spatial, reduced):
        terms = prod(reduced.values())
        value, bound = self.value(source, spatial | reduced, MAX_VALUE // terms)
        out = self.tensor(tuple(spatial.values()), bound=bound * terms + 1, is_param=self.rng.random() < 0.1)
        update, start = self.rng.choice([("{} + ({})", 0), ("{} + ({})", 1), ("T.max({}, {})", -bound)])
        body = [
            "with T.init():",
            f"    {out[spatial]} = {start}",
            f"{out[spatial]} = {update.format(out[spatial], value)}",
        ]
        self.block(out.name, spatial, reduced, body)

    def argmax(self):
        source = self.source()
        spatial, reduced = self.reduction_axes(source)
        value, bound = self.value(source, spatial | reduced)
        where, top = (
            self.tensor(tuple(spatial.values()), "uint32"),
            self.tensor(tuple(spatial.values()), bound=bound + 1),
        )
        better = f"{value} > {top[spatial]}"
        body = ["with T.init():", f"    {where[spatial]} = 0", f"    {top[spatial]} = {-bound - 1}"]
        body.append(
            f'{where[spatial]} = T.Select({better}, T.Cast("uint32", {" * 64 + ".join(reduced)}), {where[spatial]})'
        )
        body.append(f"{top[spatial]} = T.max({top[spatial]}, {value})")
        self.block(top.name, spatial, reduced, body)

    def update(self):
        """Change a tensor in place, which earlier stages may have read."""
        out = self.rng.choice([tensor for tensor in self.tensors if tensor.dtype == self.dtype])
        axes = {f"i{dim}": extent for dim, extent in enumerate(out.shape)}
        was_read = out.is_read
        value = self.load(self.source(), axes)
        out.is_read, out.bound = was_read and out.is_param, out.bound + 5
        self.block(
            f"{out.name}_{len(self.lines)}", axes, {}, [f"{out[axes]} = {out[axes]} + T.max(T.min({value}, 5), -5)"]
        )

    def scan(self):
        """A block that calls its axes spatial, though each row needs the one before."""
        source = self.source()
        axes = {f"i{dim}": extent for dim, extent in enumerate(self.shape(2))}
        value = self.load(source, axes)
        out = self.tensor(tuple(axes.values()), bound=source.bound + 40, is_param=True)
        before = out[["i0 - 1", f"T.min(i1 + {self.rng.randint(0, 1)}, {axes['i1'] - 1})"]]
        self.block(out.name, axes, {}, [f"{out[axes]} = T.max({value}, T.if_then_else(i0 > 0, {before} + 1, 0))"])

    def partial(self):
        """An output of which some elements keep the caller's values."""
        source = self.source()
        axes = self.output_axes(source) or {"i0": 5}
        value, bound = self.value(source, axes)
        out = self.tensor(tuple(axes.values()), bound=bound + 3, is_param=True)
        first, last = min(axes), max(axes)
        guard = self.rng.choice([f"l{first} < {max(axes[first] - 2, 1)}", f"l{first} <= l{last}", f"l{last} % 2 == 0"])
        self.block(out.name, axes, {}, [f"T.where({guard})", f"{out[axes]} = {value}"])


def arguments(func, seed):
    """Small integers. A parameter named UPTO9_... goes from 0 to 9, and one named ROWS9_... does so in order."""
    rng, arrays = np.random.default_rng(seed), []
    for param in func.params:
        kind, most = match.groups() if (match := re.match(r"(UPTO|ROWS)(\d+)_", param.name)) else ("", 3)
        values = rng.integers(0 if kind else -3, int(most) + 1, param.shape)
        arrays.append(np.array(np.sort(values) if kind == "ROWS" else values, param.dtype))
    return arrays
