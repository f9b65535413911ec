import subprocess
import sys

FOLDING = """
import numpy as np
from sketchtune.models.graph import Node
from sketchtune.models.graph_builder import GraphBuilder
from sketchtune.models.operators import OPERATORS

builder = GraphBuilder({}, [])
number = builder.add_constant("number", np.array(1.5, np.float32))
builder.add(Node("cast", "Cast", (number,), ("narrow",), OPERATORS["Cast"], {"to": "bfloat16"}), 21)
print(builder.constants["narrow"]())
"""


def test_a_constant_is_folded_to_bfloat16_before_numpy_knows_that_dtype():
    assert subprocess.check_output([sys.executable, "-c", FOLDING], text=True) == "1.5\n"
