"""One export of a module, for one mode and for the sizes around one example."""

import gc
import json
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass, field
from functools import cached_property
from io import StringIO
from pathlib import Path
from typing import Any

import torch

from shardwise import _native, _torch
from shardwise.capture import tree, watch
from shardwise.capture.example import Example, Loss, Shapes
from shardwise.capture.outputs import named_outputs
from shardwise.capture.snapshot import Snapshot
from shardwise.errors import CaptureError, ShardwiseError

# The most elements of a constant that the importer folds.
_LITERAL = 1024
_PREFIX = "module."
# The cache's key has the versions of the packages that define these operators.
_OWN = ("aten", "prim", "prims", "higher_order", "transformers")


@dataclass
class Program:
    text: bytes
    # What the importer needs beyond the program, and the structure of the module's result.
    notes: dict[str, Any]
    # Large tensors that the code reaches other than through its module.
    constants: dict[str, torch.Tensor] = field(default_factory=dict)

    @cached_property
    def native(self) -> _native.Program:
        return _native.Program(self.text, json.dumps(self.notes))

    @property
    def is_portable(self) -> bool:
        """Whether it depends on nothing that only this process has. Foreign operators bring their own shape rules."""
        return not self.constants and not self.notes["has_foreign_operators"] and tree.is_portable(self.notes["result"])


class _Step(torch.nn.Module):
    """The module and its loss as one function from a list of tensors to another."""

    def __init__(self, module: torch.nn.Module, run: Callable[[list[torch.Tensor]], list[torch.Tensor]]) -> None:
        super().__init__()
        self.module, self.run = module, run

    def forward(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        return self.run(tensors)


def _run(
    snapshot: Snapshot, example: Example, loss: Loss | None, tensors: list[torch.Tensor], found: dict[str, Any]
) -> list[torch.Tensor]:
    """Runs under export, and leaves what it learns in `found`."""
    inputs = dict(zip(example.names, tensors, strict=True))
    # One symbol for the batch makes export quicker.
    batches = [it.shape[0] for name, it in inputs.items() if example.size_names[name][:1] == ["batch"]]
    for size in batches[1:]:
        _torch.unite(size, batches[0])
    effects = watch.Effects(snapshot.modules)
    with watch.Calls():
        output, value = example.call(snapshot.root, loss, inputs)
    has_changes = bool(effects.settle())
    effects.undo()
    outputs, result, names = named_outputs(output, value, loss is not None)
    watch.check_backward(outputs.values())
    found.update(outputs=list(outputs), result=result, renamed=names, has_changes=has_changes)
    return list(outputs.values())


def _run_twice(
    snapshot: Snapshot, example: Example, loss: Loss | None, tensors: list[torch.Tensor]
) -> list[torch.Tensor]:
    """What a forward pass leaves in its module is harmless if it is a cache or a log, and not if it is state."""
    inputs, reads = (
        dict(zip(example.names, tensors, strict=True)),
        watch.Reads([*tensors, *snapshot.root.parameters()]),
    )
    start, parameters = watch.Effects(snapshot.modules), set(map(id, snapshot.root.parameters()))
    for _ in range(2):
        effects = watch.Effects(snapshot.modules)
        with watch.Calls(), reads:
            example.call(snapshot.root, loss, inputs)
        changed = effects.settle()
        left = ((name, tensor) for name, value in changed.items() for tensor in tree.tensors_in(value))
        reads.left = {id(tensor): name for name, tensor in left if id(tensor) not in parameters}
    start.undo()
    for name, value in changed.items():
        if isinstance(value, int | float):
            raise watch.changing(name)
    return []


def export(
    snapshot: Snapshot,
    example: Example,
    loss: Loss | None,
    switches: dict[str, bool],
    shapes: Shapes,
    is_symbolic: bool,
) -> Program:
    """A symbolic export takes three times as long, and serves other sizes too."""
    fakes = _torch.FakeTensorMode(allow_non_fake_inputs=True)
    branches: list[Any] = []
    found: dict[str, Any] = {}
    with (
        _torch.plain_modes(),
        snapshot.installed(switches, fakes),
        _explained(snapshot.root),
        _quickly(),
        _torch.without_shortcuts(),
    ):
        # Fresh tensors, since export takes two that are one object to be always equal.
        with fakes:
            tensors = [torch.empty(shape, dtype=getattr(torch, example.dtypes[name])) for name, shape in shapes.items()]
        varying = [
            {at: torch.export.Dim.AUTO for at, size in enumerate(example.size_names[name]) if size} for name in shapes
        ]
        step = _Step(snapshot.root, lambda tensors: _run(snapshot, example, loss, tensors, found))
        with _torch.noting_branches(branches):
            program = torch.export.export(step, (tensors,), dynamic_shapes=(varying,) if is_symbolic else None)
        if found.pop("has_changes"):
            torch.export.export(_Step(snapshot.root, lambda it: _run_twice(snapshot, example, loss, it)), (tensors,))
        _check_writes(program)
        literals, constants = _constants(program)
        notes = found | {
            "prefix": _PREFIX,
            "inputs": list(shapes),
            "size_names": [example.size_names[name] for name in shapes],
            "tied": _tied(snapshot.root),
            "guards": _torch.guards(program, branches),
            "literals": literals,
            "has_foreign_operators": any(getattr(it, "namespace", "aten") not in _OWN for it in _targets(program)),
        }
        return Program(_torch.serialised(program), notes, constants)


def _tied(module: torch.nn.Module) -> dict[str, str]:
    """The first name of each tensor that has several, by its others."""
    first: dict[int, str] = {}
    named = [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]
    return {name: first[id(tensor)] for name, tensor in named if first.setdefault(id(tensor), name) != name}


def _check_writes(program: torch.export.ExportedProgram) -> None:
    """The importer follows writes to the first argument of ATen's in-place operators, and those of batch norm."""
    for target in _targets(program):
        written = _torch.written_arguments(target)
        if written not in ([], ["self"]) or (written and target.namespace != "aten"):
            raise CaptureError(f"{target} writes to its argument `{written[0]}`; use a form that returns its result")


def _targets(program: torch.export.ExportedProgram) -> set[Any]:
    graphs: Iterator[Any] = program.graph_module.modules()
    return {node.target for graph in graphs for node in graph.graph.nodes if node.op == "call_function"}


def _constants(program: torch.export.ExportedProgram) -> tuple[dict[str, list[str]], dict[str, torch.Tensor]]:
    """The tensors that are not the module's state: the elements of small ones, and the others themselves."""
    literals, constants = {}, {}
    for name in program.graph_signature.lifted_tensor_constants:
        tensor: Any = program.constants[name]
        name = name.removeprefix(_PREFIX)
        if tensor.is_meta or isinstance(tensor, _torch.FakeTensor):
            raise CaptureError(
                f"the forward pass reads `{name}`, of shape {list(tensor.shape)}, which has no values and is no "
                "buffer of the module; register it as one"
            )
        if tensor.numel() <= _LITERAL and not tensor.is_complex():
            literals[name] = [repr(int(it) if isinstance(it, bool) else it) for it in tensor.flatten().tolist()]
        else:
            constants[name] = tensor
    return literals, constants


@contextmanager
def _quickly() -> Iterator[None]:
    """Export makes millions of objects, and looking for garbage among them would take a third of its time."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        with _torch.without_extras():
            yield
    finally:
        if was_collecting:
            gc.enable()


@contextmanager
def _explained(module: torch.nn.Module) -> Iterator[None]:
    """Gives a failure as its cause and the line of the model at which it arose."""
    try:
        # Export prints the whole graph so far when it fails.
        with redirect_stderr(StringIO()):
            yield
    except ShardwiseError:
        raise
    except Exception as error:
        ours = (str(Path(torch.__file__).parent), str(Path(__file__).parents[1]))
        frames = [it for it in traceback.extract_tb(error.__traceback__) if not it.filename.startswith((*ours, "<"))]
        frames = [frame for frame in frames if not frame.filename.endswith("contextlib.py")]
        place = f"\n  at {frames[-1].filename}:{frames[-1].lineno}: {frames[-1].line}" if frames else ""
        cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        if "DataDependent" in type(error).__name__:
            cause = "it branches on the values in a tensor, or takes a size from them; use torch.where or a mask"
        raise CaptureError(f"{type(module).__name__} cannot be exported: {cause}{place}") from error
