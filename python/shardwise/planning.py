"""Planning, and the plan."""

from __future__ import annotations

import json
import os
import warnings
from collections.abc import Callable
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from shardwise import _native
from shardwise.errors import BadInputError, ModelError
from shardwise.options import command_line

if TYPE_CHECKING:
    import torch

    from shardwise.capture import Capture

T = TypeVar("T")


class Fields(dict[str, Any]):
    """An object of the plan file. Its keys are also attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"there is no field `{name}`, only {', '.join(self)}")
        return self[name]


class Answer(Fields):
    """What `--json` prints, as fields. `str` gives what the command prints without it."""

    def __init__(self, text: str, json_text: str) -> None:
        super().__init__(json.loads(json_text, object_hook=Fields))
        self._text = text

    def __repr__(self) -> str:
        return self._text


class Plan:
    """How a model is cut over a cluster. The plan file's fields are its attributes, and `str` gives the summary."""

    model: Fields
    mesh: list[int]
    pipeline: Fields
    predicted: Fields
    search: Fields
    baselines: list[Fields]
    operators: list[Fields]
    parameters: list[Fields]
    without_rule: list[str]

    def __init__(self, native: _native.Plan, capture: Capture | None = None) -> None:
        self.native = native
        # Only in the process that planned a module.
        self.capture = capture

    def __reduce__(self) -> tuple[Any, ...]:
        return Plan, (self.native,)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Plan:
        return Plan(_native.Plan.load(path))

    def save(self, path: str | os.PathLike[str]) -> None:
        self.native.save(path)

    def to_json(self) -> str:
        return self.native.to_json()

    def export(self, to: str, path: str | os.PathLike[str] | None = None, wrapper: str | None = None) -> str:
        """What `shardwise export --to` gives, which is also written to `path`."""
        text, differences = self.native.export(to, path, wrapper)
        for difference in differences:
            warnings.warn(difference, stacklevel=2)
        return text

    def explain(self, operator: str | None = None, top: int = 6) -> Answer:
        """Where the time and memory go or, for a name or a glob, what the `top` next-best strategies would cost."""
        return Answer(*self.native.explain(operator, top))

    def diff(self, other: Plan) -> Answer:
        """How `other` differs from this plan."""
        return Answer(*self.native.diff(other.native))

    def report(self, path: str | os.PathLike[str] | None = None) -> str:
        """One HTML page, which is also written to `path`. A notebook shows it for a plan that ends a cell."""
        return self.native.report(path)

    def trace(self, path: str | os.PathLike[str] | None = None) -> str:
        """The simulated step as JSON that Perfetto opens, which is also written to `path`."""
        return self.native.trace(path)

    def _repr_html_(self) -> str:
        return self.native.notebook_cell()

    def local(self, batch: Any) -> Any:
        """This rank's part of a global batch, which `step` and the parallel module take in its place."""
        from shardwise.runtime.local import local

        return local(self, batch)

    @cached_property
    def fields(self) -> Fields:
        return json.loads(self.to_json(), object_hook=Fields)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "native":
            raise AttributeError(name)
        return getattr(self.fields, name)

    def __str__(self) -> str:
        return self.native.summary()

    def __repr__(self) -> str:
        return f"<Plan of {self.model.name} on the mesh {'x'.join(map(str, self.mesh))}>"


def plan(
    model: torch.nn.Module | str | os.PathLike[str],
    batch: Any = None,
    *,
    cluster: str | os.PathLike[str],
    loss: Callable[..., Any] | str | None = None,
    **options: Any,
) -> Plan:
    """Finds the fastest way to cut `model` over `cluster` that fits in memory.

    `model` is a module with an example of the largest global `batch`, or else what the command line takes. `loss` is
    `loss(output)` or `loss(output, batch)`, for a module that returns none. `options` are the command line's, as in
    `precision="fp32"`, `dims={"batch": 64}` or `freeze=["model.embed*"]`.
    """
    return Plan(*_search(model, batch, loss, {"cluster": cluster, **options}, partial(_native.plan, seed=None)))


def random_plan(
    model: torch.nn.Module | str | os.PathLike[str],
    batch: Any = None,
    *,
    cluster: str | os.PathLike[str],
    seed: int,
    loss: Callable[..., Any] | str | None = None,
    capture: Capture | None = None,
    **options: Any,
) -> Plan:
    """A valid plan that no search would choose, for testing a runtime or a declared rule.

    `capture` is that of another plan with the same arguments, whose export is then used again.
    """
    drawn = partial(_native.plan, seed=seed)
    return Plan(*_search(model, batch, loss, {"cluster": cluster, **options}, drawn, capture))


class Sweep(NamedTuple):
    """By device count: the plans, with `None` where nothing fits, and their peaks or the least memory found.

    A count that cannot take the options has neither, and the table says why.
    """

    plans: dict[int, Plan | None]
    peak_bytes: dict[int, int | None]
    table: str

    def __str__(self) -> str:
        return self.table


def sweep(
    model: torch.nn.Module | str | os.PathLike[str],
    batch: Any = None,
    *,
    cluster: str,
    loss: Callable[..., Any] | str | None = None,
    **options: Any,
) -> Sweep:
    """Plans one job on each device count of `cluster`, as in `"h100:8,64,512"`. The rest is as for `plan`."""
    (table, rows), capture = _search(model, batch, loss, {"cluster": cluster, **options}, _native.sweep)
    plans = {devices: Plan(native, capture) if native else None for devices, _, native in rows}
    return Sweep(plans, {devices: peak for devices, peak, _ in rows}, table)


def _search(
    model: Any, batch: Any, loss: Any, options: dict[str, Any], native: Callable[..., T], capture: Capture | None = None
) -> tuple[T, Capture | None]:
    function = loss if callable(loss) else None
    options = options if function else {**options, "loss": loss}
    if isinstance(model, str | os.PathLike):
        if batch is not None or function:
            raise BadInputError("a batch and a loss function go with a module; for a file, give dims={'batch': 64}")
        return native(command_line(os.fspath(model), options), read_hugging_face, False), None
    if not any(kind.__name__ == "Module" for kind in type(model).__mro__):
        raise BadInputError(f"the model is a {type(model).__name__}; give a torch.nn.Module or a path")
    if batch is None:
        raise BadInputError("a module needs an example batch: shardwise.plan(module, batch, cluster=...)")
    from shardwise.capture import Capture

    captures = []
    tables = [own.sparse for own in model.modules() if type(own).__name__ in ("Embedding", "EmbeddingBag")]
    options = {"table_optimizer": "sparse", **options} if tables and all(tables) else options

    def read(_: str, model_options: dict[str, Any]) -> _native.Graph:
        captures.append(capture or Capture.of(model, batch, function, model_options))
        return captures[0].planned()

    return native(command_line(type(model).__name__, options), read, True), captures[0]


def read_hugging_face(source: str, options: dict[str, Any]) -> _native.Graph:
    try:
        from shardwise import hugging_face
        from shardwise.capture import Capture
    except ModuleNotFoundError as error:
        raise ModelError(f"{source} needs {error.name}: pip install 'shardwise[hf]'") from error
    module, batch = hugging_face.load(source, options["dims"], options["inference"])
    appends_loss = options["appends_loss"] and "labels" not in batch
    return Capture.of(module, batch, None, {**options, "dims": {}, "appends_loss": appends_loss}).planned()
