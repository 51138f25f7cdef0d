"""For each line of hexadecimal in a file, prints the tensors that the reference finds in those bytes, or null."""

import json
import sys

from safetensors import SafetensorError, deserialize

for line in open(sys.argv[1]):
    try:
        print(json.dumps(sorted([name, t["dtype"], t["shape"], t["data"].hex()] for name, t in deserialize(bytes.fromhex(line)))))
    except SafetensorError:
        print("null")
