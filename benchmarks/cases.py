"""The rows of the CPU benchmark."""

from typing import NamedTuple

from sketchtune import workloads

REFERENCE, LARGE, OTHER = "reference workloads", "large products", "other shapes and operators"


class Case(NamedTuple):
    group: str
    workload: str
    given: dict[str, int] = {}  # noqa: RUF012
    has_weights: bool = False  # then every input but the first is a constant, which each side packs ahead

    @property
    def sizes(self):
        return workloads.sizes(self.workload) | self.given

    @property
    def func(self):
        func = workloads.get(self.workload, **self.given)
        return func.with_attr("layout_free_buffers", [1]) if self.has_weights else func


def _product(group, m, n, k):
    return Case(group, "GMM", {"m": m, "n": n, "k": k})


def _resnet(side, ci, co, kernel):
    sizes = {"h": side, "w": side, "ci": ci, "co": co, "kernel": kernel, "stride": 1, "padding": kernel // 2}
    return Case(OTHER, "C2D", sizes, has_weights=True)


_CONVOLUTIONS = "C1D", "C2D", "C3D", "CAP", "DEP", "DIL", "GRP", "T2D", "CBR"
CASES = {
    **{name: Case(REFERENCE, name) for name in ("GMM", "TBG", "NRM", "SFM")},
    **{name: Case(REFERENCE, name, has_weights=True) for name in _CONVOLUTIONS},
    "GMM1024": _product(LARGE, 1024, 1024, 1024),
    "GMM2048": _product(LARGE, 2048, 2048, 2048),
    "GMM509": _product(OTHER, 509, 1021, 257),
    "R50_3X3_56": _resnet(56, 64, 64, 3),
    "R50_3X3_28": _resnet(28, 128, 128, 3),
    "R50_3X3_14": _resnet(14, 256, 256, 3),
    "R50_3X3_7": _resnet(7, 512, 512, 3),
    "R50_1X1_56": _resnet(56, 64, 256, 1),
    "R50_1X1_14": _resnet(14, 1024, 256, 1),
    **{name: Case(OTHER, name, has_weights=True) for name in ("C2D_NCHW", "DENSE")},
    **{name: Case(OTHER, name) for name in ("LNORM", "ATT", "GEMV", "POOL", "STENCIL")},
}
