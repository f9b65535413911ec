import numpy as np

import sketchtune

# LLVM's SROA joins the two halves of `pad` into one vector, and uses that before it is defined.
OUT_OF_ORDER = """
@T.prim_func
def convtranspose_relu_6x4(data: T.Buffer((4,), "float32"), weight: T.Buffer((4, 3, 2), "float32"), relu: T.Buffer((6, 4), "float32")):
    T.func_attr({"layout_free_buffers": [1]})
    pad = T.alloc_buffer((4, 2), "float32")
    conv = T.alloc_buffer((2, 3, 4), "float32")
    for i1 in T.serial(4, annotations={"pragma_auto_unroll_max_step": 512}):
        for i2 in T.vectorized(2):
            with T.block("pad"):
                v_i1, v_i2 = T.axis.remap("SS", [i1, i2])
                pad[v_i1, v_i2] = T.if_then_else(v_i2 >= 1, data[v_i1], T.float32(0.0))
    for ax0_0 in T.serial(1, annotations={"pragma_auto_unroll_max_step": 512}):
        for ax1_0, ax2_0, ax0_1, ax1_1, ax2_1 in T.grid(3, 1, 1, 1, 1):
            for ax0_2_init, ax1_2_init, ax2_2_init, ax0_3_init, ax1_3_init in T.grid(1, 1, 1, 2, 1):
                for ax2_3_init in T.vectorized(4):
                    with T.block("conv_init"):
                        v_i1_0 = T.axis.spatial(2, ax0_0 * 2 + ax0_1 * 2 + ax0_2_init * 2 + ax0_3_init)
                        v_i1_1 = T.axis.spatial(3, ax1_0 + ax1_1 + ax1_2_init + ax1_3_init)
                        v_i2 = T.axis.spatial(4, ax2_0 * 4 + ax2_1 * 4 + ax2_2_init * 4 + ax2_3_init)
                        conv[v_i1_0, v_i1_1, v_i2] = T.float32(0.0)
            for ax3_0, ax4_0, ax0_2, ax1_2, ax2_2, ax3_1, ax4_1, ax0_3, ax1_3 in T.grid(2, 1, 1, 1, 1, 1, 1, 2, 1):
                for ax2_3 in T.vectorized(4):
                    with T.block("conv_update"):
                        v_i1_0 = T.axis.spatial(2, ax0_0 * 2 + ax0_1 * 2 + ax0_2 * 2 + ax0_3)
                        v_i1_1 = T.axis.spatial(3, ax1_0 + ax1_1 + ax1_2 + ax1_3)
                        v_i2 = T.axis.spatial(4, ax2_0 * 4 + ax2_1 * 4 + ax2_2 * 4 + ax2_3)
                        v_rc = T.axis.reduce(2, ax3_0 + ax3_1)
                        v_r0 = T.axis.reduce(1, ax4_0 + ax4_1)
                        T.block_attr({"meta_schedule.tiling_structure": "SSRSRS"})
                        if v_r0 * 4 + (v_i2 * 3 + 1) % 4 < 2:
                            conv[v_i1_0, v_i1_1, v_i2] = conv[v_i1_0, v_i1_1, v_i2] + pad[v_i1_0 * 2 + v_rc, v_i2 + v_r0 - (v_i2 * 3 + 1) // 4 + 1] * weight[v_i1_0 * 2 + v_rc, v_i1_1, 1 - v_r0 * 4 - (v_i2 * 3 + 1) % 4]
    for ax0_ax1_ax2_fused in T.vectorized(24, annotations={"pragma_auto_unroll_max_step": 512}):
        with T.block("relu"):
            v_i1_0 = T.axis.spatial(2, ax0_ax1_ax2_fused // 12)
            v_i1_1 = T.axis.spatial(3, ax0_ax1_ax2_fused // 4 % 3)
            v_i2 = T.axis.spatial(4, ax0_ax1_ax2_fused % 4)
            relu[v_i1_0 * 3 + v_i1_1, v_i2] = T.max(conv[v_i1_0, v_i1_1, v_i2], T.float32(0.0))
"""  # noqa: E501


def test_code_that_sroa_would_break_is_built_without_it():
    func, rng = sketchtune.parse(OUT_OF_ORDER), np.random.default_rng(0)
    inputs = [rng.integers(-3, 4, param.shape).astype("float32") for param in func.params[:2]]
    np.testing.assert_array_equal(sketchtune.build(func)(*inputs), sketchtune.evaluate(func, *inputs))
