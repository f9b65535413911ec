"""What a CPU kernel and the code that loads it agree on. Saved models hold such kernels, so none of it may change."""

# The two entries of a kernel, and the thread pool's function that it calls.
PREPARE = "sketchtune_prepare"
RUN = "sketchtune_run"
PARALLEL = "sketchtune_parallel"

# Of packed weights and workspaces: a cache line, and the widest vector.
ALIGNMENT = 64
