"""signing.py FUNCTION ARGUMENT...: prints a result as JSON. The verifier follows docs/seal-format.md, not our code."""

import base64
import hashlib
import json
import struct
import sys
from pathlib import Path

from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, utils

PREFIX = "tensorfile.seal."


def number(value):
    return struct.pack("<Q", value)


def text(value):
    return number(len(value.encode())) + value.encode()


def verify_file(path, pem):
    content = Path(path).read_bytes()
    end = 8 + struct.unpack_from("<Q", content)[0]
    entries, data = json.loads(content[8:end]), content[end:]
    metadata = entries.pop("__metadata__")
    seal = {key.removeprefix(PREFIX): value for key, value in metadata.items() if key.startswith(PREFIX)}

    message = text("tensorfile seal") + text("1") + number(len(entries))
    for name in sorted(entries, key=str.encode):
        entry = entries[name]
        assert set(entry) == {"dtype", "shape", "data_offsets"}
        message += text(name) + text(entry["dtype"]) + b"".join(map(number, [len(entry["shape"]), *entry["shape"], *entry["data_offsets"]]))
    covered = sorted(set(metadata) - {PREFIX + "checksum", PREFIX + "signature"}, key=str.encode)
    message += number(len(covered)) + b"".join(text(key) + text(metadata[key]) for key in covered)

    key, signature = serialization.load_pem_public_key(pem), base64.b64decode(seal["signature"])
    if seal["algorithm"] == "ed25519":
        key.verify(signature, message)
    else:
        halves = (int.from_bytes(signature[at:at + 32], "big") for at in (0, 32))
        key.verify(utils.encode_dss_signature(*halves), message, ec.ECDSA(hashes.SHA256()))
    assert (seal["version"], seal["key"], seal["checksum"]) == ("1", hashlib.sha256(pem).hexdigest(), hashlib.sha256(message).hexdigest())
    size = int(seal["chunk_size"])
    assert base64.b64decode(seal["digests"]) == b"".join(hashlib.sha256(data[at:at + size]).digest() for at in range(0, len(data), size))
    return seal.get("shard")


def verify_seals(key_path, *paths):
    return [verify_file(path, Path(key_path).read_bytes()) for path in paths]


def sign_in_shards(folder, key_path):
    import model_signing

    settings = model_signing.hashing.Config().use_shard_serialization(shard_size=1000)
    model_signing.signing.Config().use_elliptic_key_signer(private_key=key_path).set_hashing_config(settings).sign(folder, f"{folder}/model.sig")


def loads_as(original, folder):
    import torch
    from transformers import AutoModel

    expected, actual = (AutoModel.from_pretrained(path).state_dict() for path in (original, folder))
    return expected.keys() == actual.keys() and all(torch.equal(value, actual[name]) for name, value in expected.items())


print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
