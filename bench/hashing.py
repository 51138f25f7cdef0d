"""hashing.py MODE PATH: one timed job, by the protocol in measure.ts."""

import hashlib
import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

mode, path = sys.argv[1:]
BLOCK = os.urandom(1 << 20)


def hash_blocks(count):
    digest = hashlib.sha256()
    for _ in range(count):
        digest.update(BLOCK)


print(json.dumps({"anonymous": 0}), flush=True)
input()
start = time.perf_counter()
if mode == "file":
    with open(path, "rb") as file:
        hashlib.file_digest(file, "sha256")
else:
    # As many bytes as the file has, from the processor's cache, on all cores.
    cores = len(os.sched_getaffinity(0))
    list(ThreadPoolExecutor(cores).map(hash_blocks, [os.path.getsize(path) // len(BLOCK) // cores] * cores))
print(json.dumps({"ms": (time.perf_counter() - start) * 1e3}), flush=True)
