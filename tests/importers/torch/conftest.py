import pytest
import torch

from harness.torch_cases import Unscheduled, compiled, recorded_plans


@pytest.fixture(autouse=True)
def afresh():
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture
def plans():
    """The plan of each graph that the test compiles."""
    with recorded_plans() as found:
        yield found


@pytest.fixture(scope="session")
def database():
    with Unscheduled() as opened:
        yield opened


@pytest.fixture
def compile(database, plans):
    """`torch.compile` with real kernels that have no schedule."""
    return lambda function, **settings: compiled(function, database, **settings)


@pytest.fixture
def inference():
    with torch.no_grad():
        yield
