"""What `verify` computes on cut ONNX models, against ONNX's own node tests and onnxruntime."""

import re
import warnings
from collections import defaultdict
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from onnx.backend.test.case.node import collect_testcases

from shardwise import _native
from shardwise.planning import read_hugging_face

ROOT = Path(__file__).parents[2]
# Their numbers depend on the generator, or on f32's error: one rounds 127.49999 where f64 has the exact 127.5.
LEFT_OUT = re.compile("bernoulli|training_dropout|^test_dynamicquantizelinear_expanded$")
# Its expected values count a window's overhang past the padding. onnxruntime does not, and is the reference here.
DISPUTED = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"


def verify(model, inputs, folder, *options):
    """The outputs of the chosen plan, or None if the model is refused."""
    np.savez(folder / "in.npz", **inputs)
    words = [model, "--inputs", folder / "in.npz", "--save", folder / "out.npz", *options]
    status = _native.run(["shardwise", "verify", *map(str, words)], read_hugging_face)
    assert status in (0, 2), f"a plan differs from the uncut model: {model}"
    return dict(np.load(folder / "out.npz")) if status == 0 else None


def plain_arrays(values):
    """None if any is a sequence, a string or of a type that NumPy lacks."""
    arrays = [numpy_helper.to_array(own) if isinstance(own, onnx.TensorProto) else own for own in values]
    is_plain = all(isinstance(own, np.ndarray | np.generic) and own.dtype.isbuiltin == 1 for own in arrays)
    return [np.asarray(own) for own in arrays] if is_plain and all(own.dtype.kind in "fiub" for own in arrays) else None


def agrees(got, want, case):
    tolerance = 2e-2 if want.dtype == np.float16 else case.rtol
    return got.shape == want.shape and np.allclose(got, want, rtol=tolerance, atol=tolerance / 100, equal_nan=True)


def test_the_kernels_pass_onnxs_node_tests(tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases()
    results = defaultdict(list)
    for case in cases:
        inputs, outputs = map(plain_arrays, case.data_sets[0])
        if inputs is None or outputs is None or LEFT_OUT.search(case.name):
            continue
        # Shapes and axes must be known when a model is read, so all but the first input become constants.
        graph = case.model.graph
        fed = 0 if any(node.op_type in ("Range", "ConstantOfShape", "If") for node in graph.node) else 1
        named = list(zip([own.name for own in graph.input], inputs, strict=True))
        if case.name == DISPUTED:
            outputs = onnxruntime.InferenceSession(case.model.SerializeToString()).run(None, dict(named))
        graph.metadata_props.add(key="pkg.torch.export.ExportedProgram.graph_signature", value="no parameters")
        graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in named[fed:])
        onnx.save(case.model, tmp_path / "case.onnx")
        options = ["--cluster=cpu:2", "--inference", "--random=2"]
        got = verify(tmp_path / "case.onnx", dict(named[:fed]), tmp_path, *options)
        if got is None:
            results["refused"].append(case.name)
        else:
            passes = all(agrees(got[own.name], want, case) for own, want in zip(graph.output, outputs, strict=True))
            results["passed" if passes else "wrong"].append(case.name)
    assert results["wrong"] == []
    counts = f"{len(results['passed']):,} pass and {len(results['refused']):,} are refused"
    assert counts in " ".join((ROOT / "docs/architecture.md").read_text().split()), f"the manual should say: {counts}"


@pytest.mark.parametrize("model", sorted((ROOT / "testdata/models/tiny").glob("*.onnx")), ids=lambda path: path.stem)
@pytest.mark.parametrize("devices", [4, 6, 8])
def test_cut_models_give_onnxruntimes_outputs(model, devices, tmp_path):
    session = onnxruntime.InferenceSession(model)
    random = np.random.default_rng(devices)
    inputs = {}
    for own in session.get_inputs():
        shape = [{"batch": 5, "seq": 11}.get(size, size) for size in own.shape]
        if own.type == "tensor(float)":
            inputs[own.name] = random.standard_normal(shape, dtype=np.float32)
        else:
            inputs[own.name] = random.integers(0, 256 if own.name == "input_ids" else 2, shape)
    if "attention_mask" in inputs:
        inputs["attention_mask"][:, :3] = 1
    got = verify(model, inputs, tmp_path, f"--cluster=cpu:{devices}", "--random=20")
    for own, want in zip(session.get_outputs(), session.run(None, inputs), strict=True):
        np.testing.assert_allclose(got[own.name], want, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "gates", "attributes"),
    [
        ("LSTM", 4, {}),
        ("GRU", 3, {}),
        ("GRU", 3, {"linear_before_reset": 1}),
        ("RNN", 1, {"activations": ["Relu", "Relu"]}),
    ],
)
def test_recurrent_layers_give_onnxruntimes_outputs_on_uneven_lengths(kind, gates, attributes, tmp_path):
    def draw(*shape):
        return random.standard_normal(shape, dtype=np.float32)

    def declare(name, array):
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)

    random, size, states = np.random.default_rng(0), 6, ["h", "c"] if kind == "LSTM" else ["h"]
    weights = {"w": draw(2, gates * size, 3), "r": draw(2, gates * size, size), "b": draw(2, 2 * gates * size)}
    inputs = {"x": draw(4, 5, 3), "lengths": np.int32([4, 1, 3, 4, 2])} | {name: draw(2, 5, size) for name in states}
    outputs = ["y"] + [f"last_{name}" for name in states]
    names = ["x", *weights, "lengths", *states]
    graph = helper.make_graph(
        [helper.make_node(kind, names, outputs, direction="bidirectional", hidden_size=size, **attributes)],
        kind,
        [declare(name, array) for name, array in inputs.items()],
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in outputs],
        [numpy_helper.from_array(array, name) for name, array in weights.items()],
    )
    path = tmp_path / "layer.onnx"
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)
    got = verify(path, inputs, tmp_path, "--cluster=cpu:4", "--random=4")
    for name, want in zip(outputs, onnxruntime.InferenceSession(path).run(None, inputs), strict=True):
        np.testing.assert_allclose(got[name], want, rtol=1e-4, atol=1e-4)
