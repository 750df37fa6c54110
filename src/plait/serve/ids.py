"""The ids of runs and conversations. Whoever holds one may use it, so none can be guessed."""

import os
import re
from hashlib import blake2b
from typing import Literal

from plait.wire import InputError

Kind = Literal["run", "conversation"]

KEY = "^[0-9a-fA-F]{8}-?[0-9a-fA-F]{4}-?[47][0-9a-fA-F]{3}-?[0-9a-fA-F]{4}-?[0-9a-fA-F]{12}$"
"""An idempotency key is a random UUID, since the ids that are made from it are only as secret as it is."""


def new_id(kind: Kind, seed: bytes | None = None) -> str:
    """A random id, or the one that belongs to a seed."""
    secret = os.urandom(16) if seed is None else blake2b(seed, digest_size=16, person=kind.encode()).digest()
    return f"{kind}_{secret.hex()}"


def is_served(kind: Kind, name: str) -> bool:
    """Whether a server made this id. The store may also hold ids that people chose, which a client could guess."""
    return re.fullmatch(kind + "_[0-9a-f]{32}", name) is not None


def seed_of(key: str, *request: str | None) -> bytes:
    """What is the same only when one caller repeats one request with one key."""
    if not re.match(KEY, key):
        raise InputError("Idempotency-Key", "should be a random UUID, so that no other caller can have the same")
    return repr((key, request)).encode()
