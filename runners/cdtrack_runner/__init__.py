"""What a GPU machine runs."""

import os

# Both are read as torch starts, and matter only on a CPU. Threads that spin for long while they wait make a worker
# ten times slower on shared cores; without huge pages, a fifth of a large pass goes on page faults.
os.environ.setdefault("GOMP_SPINCOUNT", "10000")
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
