"""Writes models by their names: `make.py FOLDER densenet-60.onnx unet.pt2 decoder-80.toml`."""

import importlib
import sys
from pathlib import Path

DECODER = """layers = {}
hidden = 8192
ffn = 28672
heads = 64
kv_heads = 8
vocab = 128256
mlp = "swiglu"
"""


def write(path: Path, name: Path) -> None:
    kind, _, size = name.stem.partition("-")
    if name.suffix == ".toml":
        path.write_text(DECODER.format(size))
    elif name.suffix == ".onnx":
        path.write_bytes(getattr(importlib.import_module("graphs"), kind)(int(size)).SerializeToString())
    else:
        import programs
        import torch

        with torch.device("meta"):
            program = getattr(programs, kind)()
        torch.export.save(program, path)


if __name__ == "__main__":
    folder, *names = map(Path, sys.argv[1:])
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        # A run that is stopped must leave no half of a model under the model's name.
        partial = folder / f"partial{name.suffix}"
        write(partial, name)
        partial.rename(folder / name)
