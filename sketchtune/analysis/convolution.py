"""Recognising a 3x3 convolution of stride 1 by how its factors depend on its axes, whatever its layout or spelling."""

from itertools import combinations, permutations, product
from typing import NamedTuple

from sketchtune.analysis import stage
from sketchtune.ir import ops
from sketchtune.ir.expr import Expr, Op
from sketchtune.ir.index import ZERO, Index, Var
from sketchtune.ir.rewrite import Rewrite
from sketchtune.ir.stmt import Definition, memoised

WINDOW = 3


class Slide(NamedTuple):
    """A spatial axis and a reduction axis on which the image depends only through `place + offset(tap)`."""

    place: Var
    tap: Var
    mirrored: bool

    def offset(self, tap: Index) -> Index:
        """The pixel of the window that a tap meets, and also the tap that meets a pixel."""
        return WINDOW - 1 - tap if self.mirrored else tap

    def at(self, pixel: Index) -> dict[Var, Index]:
        """Values of the two axes with which the image factor gives this pixel."""
        return {self.place: pixel, self.tap: self.offset(ZERO)}


class Convolution(NamedTuple):
    """A sum of `image * weight` with two sliding axes. Its other axes are classed by the factors that use them."""

    image: Expr
    weight: Expr
    slides: tuple[Slide, Slide]
    groups: list[Var]  # spatial axes of both factors
    batch: list[Var]  # spatial axes that the weight lacks
    inputs: list[Var]  # reduction axes: the input channels, and the window of a third dimension
    outputs: list[Var]  # spatial axes of the weight alone


@memoised
def convolution(definition: Definition) -> Convolution | None:
    """Describe a block that sums products over a 3x3 window of stride 1. Axes of extent 1 are left out."""
    store = stage.sole_store(definition)
    taps = [axis.var for axis in definition.axes if axis.reduce and axis.var.extent == WINDOW]
    match store and len(taps) > 1 and stage.reducer(store):
        case "add", Op("mul", factors):
            units = Rewrite({axis.var: ZERO for axis in definition.axes if axis.var.extent == 1})
            for image, weight in permutations(map(units.expr, factors)):
                if found := _with_image(definition, image, weight, taps):
                    return found
    return None


def _with_image(definition: Definition, image: Expr, weight: Expr, taps: list[Var]) -> Convolution | None:
    long = [axis for axis in definition.axes if axis.var.extent > 1]
    in_image, in_weight = ops.variables(image), ops.variables(weight)
    places = [axis.var for axis in long if not axis.reduce and axis.var in in_image - in_weight]
    slides = [Slide(*each) for each in product(places, taps, (False, True)) if _slides(image, Slide(*each))]
    pairs = [(a, b) for a, b in combinations(slides, 2) if a.place is not b.place and a.tap is not b.tap]
    if not pairs:
        return None
    rows, columns = pairs[-1]
    others = [axis for axis in long if axis.var not in (rows.place, rows.tap, columns.place, columns.tap)]
    spatial = [axis.var for axis in others if not axis.reduce]
    return Convolution(
        image,
        weight,
        (rows, columns),
        groups=[var for var in spatial if var in in_weight & in_image],
        batch=[var for var in spatial if var not in in_weight],
        inputs=[axis.var for axis in others if axis.reduce],
        outputs=[var for var in spatial if var in in_weight - in_image],
    )


def _slides(image: Expr, slide: Slide) -> bool:
    return Rewrite(slide.at(slide.place.index + slide.offset(slide.tap.index))).expr(image) == image
