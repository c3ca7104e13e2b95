"""Fills `fuzz/corpus` with valid inputs for each target. Run it from the repository root, with the `test` extra."""

import hashlib
import io
import json
import re
import sys
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

import shardwise

Seeds = Iterator[str | bytes]
LARGEST = 1 << 16


def files(*globs: str) -> Seeds:
    return (path.read_bytes() for glob in globs for path in Path().glob(glob))


def onnx() -> Seeds:
    yield from files("testdata/**/*.onnx", "examples/*.onnx")
    for case in collect_testcases():
        graph, inputs = case.model.graph, case.data_sets[0][0]
        is_small = all(isinstance(own, np.ndarray | np.generic) and own.size < 200 for own in inputs)
        if is_small and len(graph.node) < 20:
            named = zip(graph.input, inputs, strict=True)
            constants = [numpy_helper.from_array(np.asarray(array), value.name) for value, array in named]
            graph.metadata_props.add(key="pkg.torch.export.ExportedProgram.graph_signature")
            # Shapes and axes must be known when a model is read. Once the first input is too, the nodes are folded.
            for added in (constants[1:], constants[:1]):
                graph.initializer.extend(added)
                yield case.model.SerializeToString()


def pt2() -> Seeds:
    sys.path.append("python/tests")
    from test_capture_numbers import FAMILIES, Functions

    def exported(module: torch.nn.Module, *batch: torch.Tensor) -> str:
        file = io.BytesIO()
        torch.export.save(torch.export.export(module, batch), file)
        archive = zipfile.ZipFile(file)
        program = json.loads(archive.read(next(it for it in archive.namelist() if it.endswith("models/model.json"))))
        for node in program["graph_module"]["graph"]["nodes"]:
            node["metadata"] = {}
        return json.dumps(program, separators=(",", ":"))

    batch = (torch.randn(4, 6, 8), torch.randn(2, 4, 8, 8), torch.randint(4, (4, 6)))
    yield from (exported(Functions([function]), *batch) for family in FAMILIES.values() for function in family)
    layers = torch.nn.Conv2d(4, 4, 3), torch.nn.BatchNorm2d(4), torch.nn.Dropout(), torch.nn.Linear(6, 2)
    yield exported(torch.nn.Sequential(*layers), batch[1])


def op() -> Seeds:
    def value(text: str) -> object:
        return json.loads(text) if re.match(r"[\d\[-]|true|false", text) else text

    cases = Path("crates/cli/tests/cli/op_families.rs").read_text()
    for kind, words in re.findall(r"^    (\w+) ([^|\n]+) \| \[", cases, re.MULTILINE):
        attributes = {key: value(text) for key, text in re.findall(r"(\w+)=(\S+)", words)}
        yield json.dumps([kind, [word for word in words.split() if "=" not in word], attributes])


def arrays() -> Seeds:
    yield from files("testdata/*.npz")
    for dtype in ("?", "i1", ">i2", "u4", "i8", "f2", "f4", ">f8", "O", "i4,f4"):
        for array in (np.zeros((), dtype), np.zeros((2, 3), dtype).T):
            file = io.BytesIO()
            np.save(file, array)
            yield file.getvalue()


def nccl_tests() -> Seeds:
    for name, shards, bus, hosts in (("all_reduce", 1, 1, 1), ("reduce_scatter", 4, 0.75, 2)):
        lines = [f"# Collective test starting: {name}_perf"]
        lines += [f"# Rank {at} Group 0 Pid 7 on n{at // 2} device {at % 2} [0x1] H100" for at in range(2 * hosts)]
        lines += ["# size count type redop root time algbw busbw #wrong", "n0:7:9 [0] NCCL INFO Launch mode Parallel"]
        for size, micros in ((1 << 20, 50), (1 << 30, 8000)):
            rate = size / micros / 1e3
            lines += [f"{size} {size // 4 // shards} float sum -1 {micros} {rate:.2f} {rate * bus:.2f} 0 7 1 1 0"]
        yield "\n".join(lines)


def strategies() -> Seeds:
    yield shardwise.plan("testdata/mindspore/wide-deep.mindir", cluster="cpu:2").export("mindspore")


NODES = {"costs": [[1, 9], [7, 2, 30]], "usages": [[8, 1], [2, 5, 1]], "intervals": [[0, 2], [1, 3]]}
PROBLEM = {"nodes": NODES, "edges": {"nodes": [[0, 1]], "costs": [[5, 0, 0, 0, 4, 0]]}, "usage_limit": 10}
TABLE = "[[table]]\nname = 'tables.{0, 2-3}'\n"
SEEDS = {
    "arrays": arrays(),
    "cluster": [b"devices = 64\n" + bytes(text) for text in files("crates/cost/**/*.toml")],
    "decoder": [re.sub(rb"layers = \d+", b"layers = 2", bytes(text)) for text in files("examples/decoder-*.toml")],
    "mindir": files("testdata/mindspore/*.mindir"),
    "nccl_tests": nccl_tests(),
    "notations": [
        "dp=2,fsdp=4,zero=2,sp=1,recompute=full",
        "8x8",
        "[64@0, 1, 8@1*4*128]+2",
        "[[2,4],[4,1]]",
        "((8,),)",
        "?16%4x8:bf16:param",
        "80GiB",
        "h100:8,64",
        "*.up=[[8,1]]->[[1,8]]",
        "1.25",
        "pp=4,microbatch=2,interleave=2,ep=2,cp=2,tp=2",
    ],
    "onnx": onnx(),
    "op": op(),
    "pins": ["# norms\n*=[[2,1,1],[1],[1]]\n", "*=[[2,1,1]]->[[1,1,2]]\r\n'ln.*' = ((2,),)"],
    "plan": files("testdata/plans/*.json"),
    "problem": [json.dumps({"problem": PROBLEM})],
    "pt2": pt2(),
    "rules": [*files("examples/*.rules"), "Mix: ... k, +k n -> ... n | whole n\ncom.acme::Rank: batch-parallel"],
    "strategies": strategies(),
    "tables": [
        TABLE + "ids_per_sample = 4\ndistinct = 0.3\nhit_rate = 0.9\nplacement = 'rows'\ndevices = [1, 0]",
        TABLE + "placement = 'fields'\nfields = [10, 20]\nhost = true\ncache = 0.2",
    ],
}

warnings.simplefilter("ignore")
for target in sys.argv[1:] or SEEDS:
    folder = Path("fuzz/corpus", target)
    folder.mkdir(parents=True, exist_ok=True)
    for seed in SEEDS[target]:
        data = seed.encode() if isinstance(seed, str) else seed
        if len(data) <= LARGEST:
            (folder / hashlib.sha1(data).hexdigest()).write_bytes(data)
