"""ONNX graphs of any size, in shapes that are hard for a planner. Their weights are external, and are never written."""

import random
from itertools import pairwise
from typing import Any

import onnx
from onnx import TensorProto, helper


class Builder:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.inputs: list[onnx.ValueInfoProto] = []
        self.weights: list[TensorProto] = []

    def input(self, *sizes: int, dtype: int = TensorProto.FLOAT) -> str:
        self.inputs.append(helper.make_tensor_value_info(f"input{len(self.inputs)}", dtype, ["batch", *sizes]))
        return self.inputs[-1].name

    def weight(self, *sizes: int) -> str:
        weight = TensorProto(name=f"weight{len(self.weights)}", dims=sizes, data_type=TensorProto.FLOAT)
        weight.data_location = TensorProto.EXTERNAL
        weight.external_data.add(key="location", value="absent.bin")
        self.weights.append(weight)
        return weight.name

    def add(self, kind: str, *inputs: str, **attributes: Any) -> str:
        name = f"{kind.lower()}{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [name], name, **attributes))
        return name

    def linear(self, x: str, inputs: int, outputs: int) -> str:
        return self.add("MatMul", x, self.weight(inputs, outputs))

    def mlp(self, x: str, *widths: int) -> str:
        for inputs, outputs in pairwise(widths):
            x = self.add("Relu", self.linear(x, inputs, outputs))
        return x

    def convolution(self, x: str, inputs: int, outputs: int, side: int) -> str:
        return self.add("Conv", self.add("Relu", x), self.weight(outputs, inputs, side, side), pads=[side // 2] * 4)

    def classifier(self, x: str, width: int) -> onnx.ModelProto:
        logits = helper.make_tensor_value_info(self.linear(x, width, 1000), TensorProto.FLOAT, None)
        graph = helper.make_graph(self.nodes, "graph", self.inputs, [logits], self.weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)])


def unlike(layers: int) -> onnx.ModelProto:
    """Residual blocks of which no two have the same widths."""
    graph, draw = Builder(), random.Random(0)
    x, width = graph.input(256, 1024), 1024
    for inner in draw.sample(range(1024, 16384, 8), layers):
        following = draw.randrange(512, 2048, 8)
        normed = graph.add("LayerNormalization", x, graph.weight(width))
        x = graph.add("Add", x, graph.linear(graph.mlp(normed, width, inner), inner, width))
        x, width = graph.linear(x, width, following), following
    return graph.classifier(x, width)


def densenet(layers: int) -> onnx.ModelProto:
    """Four blocks, in which each layer reads all those before it."""
    graph = Builder()
    x, width = graph.convolution(graph.input(3, 56, 56), 3, 64, 7), 64
    for _ in range(4):
        features = [x]
        for _ in range(layers // 4):
            narrow = graph.convolution(graph.add("Concat", *features, axis=1), width, 128, 1)
            features.append(graph.convolution(narrow, 128, 32, 3))
            width += 32
        x, width = graph.convolution(graph.add("Concat", *features, axis=1), width, width // 2, 1), width // 2
        x = graph.add("AveragePool", x, kernel_shape=[2, 2], strides=[2, 2])
    return graph.classifier(graph.add("Flatten", graph.add("GlobalAveragePool", x)), width)


def branches(count: int) -> onnx.ModelProto:
    """Two rounds of towers of different widths, which all read one tensor and are joined again."""
    graph, draw = Builder(), random.Random(0)
    x = graph.input(128, 1024)
    for _ in range(2):
        towers = [graph.mlp(x, 1024, draw.randrange(256, 4096, 64), 64) for _ in range(count)]
        x = graph.linear(graph.add("Concat", *towers, axis=2), 64 * count, 1024)
    return graph.classifier(x, 1024)


def wired(layers: int) -> onnx.ModelProto:
    """Each layer reads the sum of the last and of two others, drawn from all before it."""
    graph, draw = Builder(), random.Random(0)
    results = [graph.mlp(graph.input(256, 1024), 1024, 1024)]
    for _ in range(layers):
        total = graph.add("Add", graph.add("Add", results[-1], draw.choice(results)), draw.choice(results))
        results.append(graph.mlp(total, 1024, 1024))
    return graph.classifier(results[-1], 1024)


def tables(count: int) -> onnx.ModelProto:
    """A recommender whose tables have from ten to three million rows, and bags of up to 40 ids."""
    graph, draw = Builder(), random.Random(0)
    sums = graph.add("Constant", value_ints=[1])
    features, width = [graph.mlp(graph.input(13), 13, 512, 128)], 128
    for _ in range(count):
        rows, columns = int(10 ** draw.uniform(1, 6.5)), draw.choice([16, 32, 64, 128])
        ids = graph.input(draw.randint(2, 40), dtype=TensorProto.INT64)
        features.append(graph.add("ReduceSum", graph.add("Gather", graph.weight(rows, columns), ids), sums, keepdims=0))
        width += columns
    return graph.classifier(graph.mlp(graph.add("Concat", *features, axis=1), width, 1024, 512), 512)
