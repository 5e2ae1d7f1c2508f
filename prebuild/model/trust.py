"""Ed25519 signatures. `cryptography` is imported only once a key is in use."""

from __future__ import annotations

import base64
from collections.abc import Collection

from ..formats import key_id as key_id
from ..lazy import NamedTuple
from .manifest import Artifact


class Signed(NamedTuple):
    """Something other than an artifact that has signatures."""

    message: bytes
    signatures: dict[str, str]  # by key id

    @classmethod
    def of(cls, message: bytes, stored: object) -> Signed:
        """Take the signatures from a stored field. What is malformed there counts as none."""
        items = stored.items() if isinstance(stored, dict) else ()
        return cls(message, {key: value for key, value in items if key.isalnum() and isinstance(value, str)})


def public_key_of(private_key: bytes) -> bytes:
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
    from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

    key = Ed25519PrivateKey.from_private_bytes(private_key).public_key()
    return key.public_bytes(Encoding.Raw, PublicFormat.Raw)


def signatures_on(message: bytes, private_key: bytes | None) -> dict[str, str]:
    """Return the key's signature by its id, or nothing if there is no key."""
    if not private_key:
        return {}
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

    signature = Ed25519PrivateKey.from_private_bytes(private_key).sign(message)
    return {key_id(public_key_of(private_key)): base64.b64encode(signature).decode()}


def sign(artifact: Artifact, private_key: bytes) -> Artifact:
    added = signatures_on(artifact.message, private_key)
    return Artifact.parse({"manifest": artifact.signed, "signatures": {**artifact.signatures, **added}})


def distrust(artifact: Artifact | Signed, trusted_keys: Collection[bytes]) -> str | None:
    """Say why `artifact` fails the check, if it does. With no trusted keys there is no check."""
    if not trusted_keys:
        return None
    if not artifact.signatures:
        return "it is not signed"
    signers = [key for key in trusted_keys if key_id(key) in artifact.signatures]
    if not signers:
        return f"it is signed by key {', '.join(artifact.signatures)}, which is not trusted"
    if not any(_verifies(artifact, key) for key in signers):
        return "its manifest was changed after it was signed"
    return None


def _verifies(artifact: Artifact | Signed, public_key: bytes) -> bool:
    from cryptography.exceptions import InvalidSignature
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

    try:
        signature = base64.b64decode(artifact.signatures[key_id(public_key)])
        Ed25519PublicKey.from_public_bytes(public_key).verify(signature, artifact.message)
    except (InvalidSignature, ValueError):
        return False
    return True
