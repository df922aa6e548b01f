"""Writes models as `ollama create` does."""

import json
from hashlib import sha256


def create(store, name, **layers):
    """Each layer is a file, a text or JSON. `name` is `host/namespace/model/tag`, or its end."""
    (store / "blobs").mkdir(parents=True, exist_ok=True)
    listed = []
    for kind, content in layers.items():
        if hasattr(content, "read_bytes"):
            data = content.read_bytes()
        else:
            data = (content if isinstance(content, str) else json.dumps(content)).encode()
        digest = sha256(data).hexdigest()
        if not (blob := store / "blobs" / f"sha256-{digest}").exists():
            blob.write_bytes(data)
        layer = {"digest": f"sha256:{digest}", "size": len(data)}
        listed.append({"mediaType": f"application/vnd.ollama.image.{kind}", **layer})
    parts = ["registry.ollama.ai", "library"][: 4 - len(name.split("/"))] + name.split("/")
    (manifest := store.joinpath("manifests", *parts)).parent.mkdir(parents=True, exist_ok=True)
    manifest.write_text(json.dumps({"schemaVersion": 2, "layers": listed}))
    return manifest
