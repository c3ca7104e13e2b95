#!/usr/bin/env python3
"""Writes cases/*.onnx from cases/*.txt, and expected.json: onnxruntime's outputs for those and for the exported models.

Needs numpy, onnx and onnxruntime. A case is in ONNX's text syntax. Its inputs with a dot in their name become random
initializers. A case whose name starts with "bad-" or "opaque-" is written but not run.
"""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

HERE = Path(__file__).parent
SIZES = {"batch": 2, "seq": 5, "past": 3, "s72": 2, "s43": 2, "s53": 5}
# onnxruntime cannot run the first.
NOT_RUN = ("llama-opset23", "bad-", "opaque-")


def write_case(text: Path) -> None:
    model, random = onnx.parser.parse_model(text.read_text()), np.random.default_rng(0)
    for stored in [value for value in model.graph.input if "." in value.name]:
        shape = [dimension.dim_value for dimension in stored.type.tensor_type.shape.dim]
        values = random.normal(0, 0.5, shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, stored.name))
        model.graph.input.remove(stored)
    onnx.save(model, text.with_suffix(".onnx"))


def example(value, random):
    shape = [SIZES.get(size, size) for size in value.shape]
    if "float" in value.type:
        return random.normal(0, 1, shape).round(2).astype(np.float32)
    values = random.integers(0, 2 if "type" in value.name else 3, shape)
    if "mask" in value.name:
        values[:] = 1
        values[-1, -2:] = 0
    return values.astype(np.int32 if "int32" in value.type else np.int64)


def run(path: Path) -> dict:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session, random = onnxruntime.InferenceSession(path, options), np.random.default_rng(0)
    inputs = {value.name: example(value, random) for value in session.get_inputs()}
    outputs = dict(zip((value.name for value in session.get_outputs()), session.run(None, inputs), strict=True))
    used = {size for value in session.get_inputs() for size in value.shape}

    def flat(arrays):
        return {name: [float(f"{x:.6g}") for x in array.flat] for name, array in arrays.items()}

    return {
        "dims": {name: size for name, size in SIZES.items() if name in used},
        "inputs": flat(inputs),
        "outputs": flat(outputs),
    }


for text in HERE.glob("cases/*.txt"):
    write_case(text)
with_weights = (path for path in sorted(HERE.glob("*/*.onnx")) if path.parent.name != "full")
models = [path for path in with_weights if not path.name.startswith(NOT_RUN)]
lines = [f'"{path.relative_to(HERE).as_posix()}":{json.dumps(run(path), separators=(",", ":"))}' for path in models]
(HERE / "expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
