"""Keyed randomness: each random choice has a seed of its own, made from what it is a choice of."""

import hashlib


def seed_of(*key: object) -> int:
    """A 32-bit seed that depends only on `key`, such as (run's seed, "crop", epoch, image)."""
    return int.from_bytes(hashlib.blake2b("/".join(map(str, key)).encode(), digest_size=4).digest())
