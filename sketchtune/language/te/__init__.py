"""Tensor expressions: a program as one formula per tensor, with TVM's names and argument order."""

from sketchtune.language.functions import *  # noqa: F403
from sketchtune.language.te.create import create_prim_func as create_prim_func
from sketchtune.language.te.reducers import comm_reducer as comm_reducer
from sketchtune.language.te.reducers import max as max
from sketchtune.language.te.reducers import min as min
from sketchtune.language.te.reducers import reduce_axis as reduce_axis
from sketchtune.language.te.reducers import sum as sum
from sketchtune.language.te.scans import scan as scan
from sketchtune.language.te.stages import compute as compute
from sketchtune.language.te.stages import extern_primfunc as extern_primfunc
from sketchtune.language.te.tensor import Tensor as Tensor
from sketchtune.language.te.tensor import placeholder as placeholder
from sketchtune.language.te.tensor import size_var as size_var
from sketchtune.language.te.tensor import var as var
