"""mbarriers, and TMA's loads and stores."""

import numpy as np
import pytest

from sketchtune import Error
from sketchtune.builder.cuda.launches import TensorMap
from tests.runtime.cuda.handwritten import DEVICES, run, whole_numbers

# c = a @ b.T in tiles of 64 by 8. One thread fetches steps of 64 terms into two slots, and a warpgroup multiplies.
PIPELINE = """
  Shared<Half, 8192> left = (Half*)shared;
  Shared<Half, 1024> right = (Half*)(shared + 16384);
  Shared<unsigned long long, 2> full = (unsigned long long*)(shared + 18432);
  Shared<unsigned long long, 2> empty = (unsigned long long*)(shared + 18448);
  const unsigned long long layout = 1ull << 62 | 64ull << 32;
  if (thread < 2) mbarrier_init<1>(full, thread), mbarrier_init<4>(empty, thread);
  proxy_fence();
  __syncthreads();
  for (int tile = 0; tile < 2; ++tile) {
    Local<float, 4> sums;
    for (int i = 0; i < 4; ++i) sums[i] = 0;
    for (int step = 0; step < 3; ++step) {
      const int slot = (tile * 3 + step) % 2, round = (tile * 3 + step) / 2;
      if (thread == 128) {
        mbarrier_wait(empty, slot, (round + 1) % 2);
        mbarrier_expect<9216>(full, slot);
        tma_load(left, slot * 4096, full, slot, map0, step * 64, blockIdx.x * 64);
        tma_load(right, slot * 512, full, slot, map1, step * 64, tile * 8);
      } else if (thread < 128) {
        mbarrier_wait(full, slot, round % 2);
        wgmma_fence(sums, 0);
        for (int k = 0; k < 64; k += 16)
          wgmma_async<8, 0, 0, layout, layout>(sums, 0, left, slot * 4096 + k, right, slot * 512 + k);
        wgmma_commit();
        wgmma_wait<0>(sums, 0);
        if (lane == 0) mbarrier_arrive(empty, slot);
      }
    }
    for (int i = 0; i < 4 * (thread < 128); ++i)
      c[(blockIdx.x * 64 + warp * 16 + lane / 4 + (i & 2) * 4) * 16 + tile * 8 + lane % 4 * 2 + i % 2] = sums[i];
  }
"""


def check_pipeline(**options):
    a, b = whole_numbers((100, 168), "float16", 1), whole_numbers((13, 168), "float16", 2)
    maps = [
        TensorMap((n, 0), 2, (168, len(x)), (336,), (64, rows), 128) for n, (x, rows) in enumerate([(a, 64), (b, 8)])
    ]
    arrays = {"a": a, "b": b, "c": np.ones((128, 16), "float32")}
    c = run(PIPELINE, arrays, blocks=2, threads=160, shared_bytes=18464, maps=maps, **options)
    np.testing.assert_array_equal(c, np.pad(a.astype("float32") @ b.astype("float32").T, ((0, 28), (0, 3))))


@pytest.mark.parametrize("device", DEVICES)
def test_one_thread_fetches_for_a_warpgroup(device):
    check_pipeline(device=device)


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        ("__syncthreads();", "", "not set up|a barrier is missing"),
        ("<9216>", "<9232>", "deadlock: phase 0 of its mbarrier lacks 0 of 1 arrivals, and 16 bytes"),
        ("<9216>", "<8192>", "it expects too little"),
        ("mbarrier_init<4>", "mbarrier_init<5>", "deadlock"),
        ("mbarrier_init<4>", "mbarrier_init<3>", "last phase may not be over"),
        ("mbarrier_wait(empty, slot, (round + 1) % 2);", "", "last phase may not be over"),
        ("slot, round % 2", "slot, 0", "tensor copy may not have filled|may miss the phase"),
        ("mbarrier_wait(full, slot, round % 2);", "if (round) mbarrier_wait(full, slot, 1);", "may"),
        ("wgmma_wait<0>", "wgmma_wait<1>", "copies to shared memory that a product may still read"),
        ("thread < 128) {", "thread < 128 && round < 2) {", "ends with tensor copies under way"),
        ("__align__(1024)", "__align__(64)", "a multiple of 128 bytes"),
    ],
)
def test_a_fault_of_a_pipeline_is_named(old, new, fault):
    with pytest.raises(Error, match=fault):
        check_pipeline(edit=(old, new))


# c is shared memory as one copy leaves it. The box starts part of the way through the swizzle's pattern.
BOX = """
  Shared<$A, 2048> box = ($A*)shared;
  Shared<unsigned long long, 1> full = (unsigned long long*)(shared + 2048);
  for (int i = lane; i < 2048; i += 32) box[i] = 0;
  if (thread == 0) mbarrier_init<1>(full, 0);
  proxy_fence();
  __syncthreads();
  if (thread == 0) mbarrier_expect<BYTES>(full, 0), tma_load(box, 128, full, 0, map0, -16, 2, -1);
  mbarrier_wait(full, 0, 0);
  for (int i = lane; i < 2048; i += 32) c[i] = box[i];
"""


def check_box(width=32, device="emulator", edit=("", ""), **changes):
    a = whole_numbers((3, 5, 48), "int8")
    tensor = TensorMap((0, 0), 1, (41, 5, 3), (48, 240), (width, 4, 3), width)._replace(**changes)
    body, arrays = BOX.replace("BYTES", str(width * 12)), {"a": a, "c": np.ones(2048, "int8")}
    c = run(body, arrays, threads=32, shared_bytes=2056, maps=[tensor], device=device, edit=edit)
    box = np.pad(a[:2, 2:, :41], ((1, 0), (0, 1), (16, 128)))[..., :width]
    expected, pieces = np.pad(box.ravel(), (128, 1920 - box.size)).reshape(128, 16), np.arange(128)
    np.testing.assert_array_equal(c, expected[pieces ^ pieces // 8 % (width // 16)].ravel())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("width", [32, 64, 128])
def test_a_box_is_swizzled_by_its_address_and_zero_outside_the_tensor(width, device):
    check_box(width, device)


@pytest.mark.parametrize(
    ("changes", "fault"),
    [
        ({"place": (0, 8)}, "an address that is a multiple of 16"),
        ({"strides": (40, 240)}, "strides that are multiples of 16"),
        ({"strides": (48,)}, "1 to 5 dimensions"),
        ({"shape": (41, 0, 3)}, "extents from 1"),
        ({"box": (32, 257, 1)}, "sides from 1 to 256"),
        ({"swizzle": 64}, "as long as its swizzle"),
        ({"strides": (48, 720)}, "larger than its array"),
        ({"edit": ("-16, 2", "-8, 2")}, "misaligned box"),
        ({"edit": ("box, 128", "box, 1792")}, "out of bounds"),
        ({"edit": ("proxy_fence();", "")}, "a proxy fence"),
        ({"edit": ("mbarrier_wait(full, 0, 0);", "__syncthreads();")}, "reads .* a tensor copy may not have filled"),
    ],
    ids=str,
)
def test_a_fault_of_a_copy_is_named(changes, fault):
    with pytest.raises(Error, match=fault):
        check_box(**changes)


# c = a in boxes of 4 rows by 32 bytes, which each warp sends through two slots of its own.
STORES = """
  Shared<float, 256> slots = (float*)shared;
  for (int box = 0; box < 3; ++box) {
    const int slot = (warp * 2 + box % 2) * 64;
    if (lane == 0) tma_wait<1>();
    sync_warp();
    slots[slot + lane] = a[(warp * 4 + lane / 8) * 24 + box * 8 + lane % 8];
    proxy_fence(); sync_warp();
    if (lane == 0) tma_store(slots, slot, map0, box * 8, warp * 4), tma_commit();
  }
  if (lane == 0) tma_wait<0>();
"""


def check_stores(columns=20, written=20, **options):
    a, c = whole_numbers((8, 24), "float32"), np.full((8, 24), 99, "float32")
    expected, tensor = c.copy(), TensorMap((1, 0), 4, (columns, 7), (96,), (8, 4), 32)
    expected[:7, :written] = a[:7, :written]
    c = run(STORES, {"a": a, "c": c}, threads=64, shared_bytes=1024, maps=[tensor], **options)
    np.testing.assert_array_equal(c, expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("columns", "written"), [(20, 20), (17, 20), (21, 24)])
def test_a_store_is_clipped_at_the_edges_of_the_tensor_in_pieces_of_16_bytes(columns, written, device):
    check_stores(columns, written, device=device)


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        ("tma_wait<1>", "tma_wait<2>", "writes shared memory that a tensor store may still read"),
        ("    sync_warp();", "", "a tensor store may still read"),
        ("proxy_fence(); sync_warp();", "sync_warp(); proxy_fence();", "stores from .* a proxy fence"),
        ("tma_wait<0>", "tma_wait<1>", "ends with tensor stores under way"),
        ("box * 8, warp * 4", "box * 8, warp * 3", "writes global memory that an asynchronous copy"),
        ("box * 8, warp * 4", "box * 8, warp * 4 - 1", "negative coordinate"),
    ],
)
def test_a_fault_of_a_store_is_named(old, new, fault):
    with pytest.raises(Error, match=fault):
        check_stores(edit=(old, new))
