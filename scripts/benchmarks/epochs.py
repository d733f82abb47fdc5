"""Prints the rate of a CachedDataset's second epoch, with whichever kdcache is on the path."""

import argparse
import os
import time

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("cache")
parser.add_argument("memory", type=int)
parser.add_argument("cores", type=int)
given = parser.parse_args()
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: given.cores])  # before torch counts them

import kdcache  # noqa: E402

kdcache.keep_freed_memory()
batches = kdcache.CachedDataset(given.cache, 32, memory=given.memory)
list(map(len, batches))
started = time.perf_counter()
print(sum(map(len, batches)) / (time.perf_counter() - started))
