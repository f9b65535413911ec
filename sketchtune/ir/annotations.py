"""The annotations on loops and blocks that several parts read. Stored traces hold these keys, so they never change."""

UNROLL_PRAGMA = "pragma_auto_unroll_max_step"  # on a loop: the most steps to unroll in it; an inner one overrides
ALIGNMENT = "buffer_dim_align"  # on a block: what `storage_align` asked of the buffers that it writes
ROLLING = "sketchtune.rolling_buffer"  # on a block: lowering keeps the rows of its output that the next iteration needs
PAIRWISE = "sketchtune.pairwise"  # on the innermost loop of a reduction: its terms may be combined as a tree
INTRINSIC = "sketchtune.intrinsic"  # on a tensorized block: the intrinsic's name
REQUIRES = "sketchtune.requires"  # on the same block: the features that the intrinsic needs of a target
INSTRUCTION = "sketchtune.instruction"  # on the outermost loop of a built-in intrinsic: its name
PREFETCH_DISTANCE = "sketchtune.prefetch_distance"  # on a loop: how many iterations ahead its streams are prefetched
GATHER_DISTANCE = "sketchtune.gather_distance"  # on the root: the same for the gathers and scatters of other loops
WINOGRAD = "winograd"  # on a function: if false, the design space keeps its convolutions as direct sums
GROWING = "sketchtune.growing"  # on a function: the positions of those of its sizes that every variant keeps whole
STREAMED = "sketchtune.streamed"  # on a function: the positions of parameters that come from memory, as weights do
UNLIKELY = "sketchtune.unlikely"  # on a loop: ordinary data never reach it, so an estimate should leave it out
