import ctypes
import platform

import pytest

from sketchtune import Error
from sketchtune.builder.cpu import toolchain
from sketchtune.runtime import linker
from sketchtune.target.host import host_archs

# Constants, a table of addresses, a jump table, zeros that are written, an import and a function of the C library.
SOURCE = """
@calls = internal global i64 0
@primes = internal constant [3 x i64] [i64 2, i64 3, i64 5]
@table = internal constant [2 x ptr] [ptr @labs, ptr getelementptr (i64, ptr @primes, i64 2)]
@given = external global i64
declare i64 @labs(i64)

define i64 @f(i64 %n) {
entry:
  %before = atomicrmw add ptr @calls, i64 1 monotonic
  switch i64 %n, label %count [i64 0, label %a  i64 1, label %b  i64 2, label %c  i64 3, label %d  i64 4, label %e]
a:
  %import = load i64, ptr @given
  ret i64 %import
b:
  %direct = call i64 @labs(i64 -7) nobuiltin
  ret i64 %direct
c:
  %function = load volatile ptr, ptr @table
  %indirect = call i64 %function(i64 -9)
  ret i64 %indirect
d:
  %place = load volatile ptr, ptr getelementptr (ptr, ptr @table, i64 1)
  %prime = load i64, ptr %place
  ret i64 %prime
e:
  ret i64 -1
count:
  ret i64 %before
}
"""
LINKERS = [linker.link_with_llvm, *[linker.link_x86] * (platform.machine() == "x86_64")]


@pytest.fixture(scope="module")
def object_code():
    return toolchain.object_code(SOURCE, host_archs()[0])


@pytest.mark.parametrize("link", LINKERS)
def test_linked_code_finds_its_data_and_what_it_imports(object_code, link):
    given = ctypes.c_int64(42)
    library = link(object_code, {"given": ctypes.addressof(given)}, ["f"])
    f = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(library.addresses["f"])
    assert list(map(f, range(7))) == [42, 7, 9, 5, -1, 5, 6]


def test_a_missing_symbol_is_named(object_code):
    with pytest.raises(Error, match=r"could not be loaded.*given"):
        linker.link(object_code, {}, ["f"])
