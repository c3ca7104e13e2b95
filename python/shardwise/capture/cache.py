"""Exports on disk, by the digest of all that they were made from."""

import gzip
import json
import os
import tempfile
import zlib
from contextlib import suppress
from pathlib import Path

from shardwise.capture.program import Program


def folder() -> Path | None:
    """`SHARDWISE_CACHE` moves it, or turns it off when it is empty."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "shardwise")
    chosen = os.environ.get("SHARDWISE_CACHE", str(usual))
    return Path(chosen) if chosen else None


def load(path: Path) -> Program | None:
    try:
        notes, text = gzip.decompress(path.read_bytes()).split(b"\n", 1)
        return Program(text, json.loads(notes))
    except (OSError, EOFError, ValueError, zlib.error):
        return None


def store(path: Path, program: Program) -> None:
    """Several ranks may do this at once. A cache that cannot be written only costs time."""
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            draft = Path(scratch, path.name)
            draft.write_bytes(gzip.compress(json.dumps(program.notes).encode() + b"\n" + program.text, 1))
            draft.replace(path)
