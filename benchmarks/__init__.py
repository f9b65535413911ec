"""Tuned kernels beside the libraries. Run `make bench` or `make demo` in the repository's root.

They run without the cache on disk, unless one says otherwise.
"""

import os

os.environ["SKETCHTUNE_CACHE_MB"] = "0"
