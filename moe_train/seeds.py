"""Randomness as a pure function of a key, so that no generator state depends on the layout."""

from hashlib import blake2b


def derive_seed(*key: int | str) -> int:
    """63 well-mixed bits, the same for this key on every machine and library version."""
    return int.from_bytes(blake2b(repr(key).encode(), digest_size=8).digest()) >> 1
