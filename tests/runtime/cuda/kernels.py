import pytest

import sketchtune
from sketchtune import Target, workloads


def by_tma(target="cuda"):
    """A product whose operands are passed as tensor maps."""
    if (target := Target.of(target)).arch != "sm_90":
        pytest.skip("needs an sm_90 device")
    sketches = sketchtune.design_space(workloads.get("GMM", m=64, n=96, k=128, dtype="float16"), target)
    return sketchtune.build(next(each for each in sketches if "wgmma_tma" in str(each)).sample(0), target)
