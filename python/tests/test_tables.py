"""Placed embedding tables on real processes against the eager module in one."""

import copy
import json

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.nn import functional

import shardwise
from ranks import on_ranks
from shardwise.capture import Capture
from shardwise.planning import random_plan
from shardwise.runtime.table_shard import sparse_rows

SAMPLES = 9
ROWS = [37, 3, 50, 21, 40]
PLACEMENTS = """
[[table]]
name = "tables.0"
placement = "rows"
devices = [2, 0, 0, 3]
[[table]]
name = "tables.1"
placement = "repeated"
[[table]]
name = "tables.2"
placement = "whole"
[[table]]
name = "tables.3"
placement = "columns"
[[table]]
name = "tables.4"
placement = "fields"
fields = [4, 30, 6]
"""


def ids(rows, shape, step):
    """Random, then all equal, and then each row in turn, which covers both sides of every border."""
    if step == 0:
        return torch.randint(rows, shape)
    return torch.full(shape, rows - 1) if step == 1 else (torch.arange(shape.numel()) + 8 * step).view(shape) % rows


class Dlrm(nn.Module):
    """Each kind of lookup: one id, weighted bags, jagged bags, and a row for each id from a table used twice."""

    def __init__(self, sparse=False):
        super().__init__()
        kinds = [nn.EmbeddingBag, nn.Embedding, nn.EmbeddingBag, nn.EmbeddingBag, nn.Embedding]
        modes = [{"mode": "sum"}, {}, {"mode": "mean"}, {"mode": "sum"}, {}]
        self.tables = nn.ModuleList(
            kind(rows, 8, sparse=sparse, **mode) for kind, rows, mode in zip(kinds, ROWS, modes, strict=True)
        )
        self.bottom, self.top = nn.Linear(3, 8), nn.Linear(81, 1)

    def forward(self, dense, one, bags, weights, values, offsets, fields, clicks):
        first, second, third, fourth, fifth = self.tables
        pooled = [first(bags, None, weights), second(one), third(values, offsets), fourth(bags % 21)]
        rows = torch.cat([torch.stack([self.bottom(dense), *pooled, fifth(bags).mean(1)], 1), fifth(fields)], 1)
        logits = self.top((rows @ rows.mT).flatten(1) / 8)
        return functional.binary_cross_entropy_with_logits(logits[:, 0], clicks)

    @staticmethod
    def batch(samples, step):
        torch.manual_seed(step)
        count, size = 4 * samples - step, torch.Size
        return {
            "dense": torch.randn(samples, 3),
            "one": ids(3, size([samples]), step),
            "bags": ids(37, size([samples, 5]), step),
            "weights": torch.randn(samples, 5),
            "values": ids(50, size([count]), step),
            "offsets": torch.randint(count, (samples,)).sort().values * (torch.arange(samples) > 1),
            "fields": ids(40, size([samples, 3]), step),
            "clicks": torch.rand(samples),
        }


class WideDeep(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide, self.deep, self.top = nn.Embedding(45, 1), nn.Embedding(45, 8), nn.Linear(40, 1)

    def forward(self, ids, weights):
        distinct, back = torch.unique(ids.flatten(), return_inverse=True)
        wide, deep = (own(distinct)[back].view(*ids.shape, -1) * weights[..., None] for own in (self.wide, self.deep))
        return torch.sigmoid(wide.sum(1) + self.top(deep.flatten(1))).mean()

    @staticmethod
    def batch(samples, step):
        torch.manual_seed(step)
        return {"ids": ids(45, torch.Size([samples, 5]), step), "weights": torch.randn(samples, 5)}


def planned(module, how=shardwise.plan, **options):
    plan = how(module, module.batch(SAMPLES, 0), cluster="cpu:4", precision="fp32", **options)
    Capture.for_plan(module, plan)
    return plan


def close(found, due, what=None):
    torch.testing.assert_close(shardwise.whole(found), due, rtol=1e-4, atol=1e-5, msg=lambda text: f"{what}: {text}")


def pair(kind, plan, *arguments):
    torch.manual_seed(0)
    eager = kind(*arguments)
    return shardwise.parallelize(copy.deepcopy(eager), plan), eager


def train(model, eager, plan, optimizers, compares_gradients=True):
    for step, samples in enumerate([SAMPLES, SAMPLES, SAMPLES, 3]):
        batch = eager.batch(samples, step)
        due = eager(**batch)
        due.backward()
        close(model.step(plan.local(batch) if step == 2 else batch), due.detach(), step)
        if compares_gradients:
            close(*({name: it.grad for name, it in own.named_parameters()} for own in (model, eager)), step)
            close(*(nn.utils.clip_grad_norm_(own.parameters(), 0.5) for own in (model, eager)), step)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    close(shardwise.full_state_dict(model), dict(eager.state_dict()))


def adamw(*modules):
    return [torch.optim.AdamW(own.parameters(), lr=1e-2, eps=1e-2) for own in modules]


def on_four(placed, other, sparse, wide_deep, folder):
    model, eager = pair(Dlrm, placed)
    assert len(model.tables[0].weight.to_local()) == [19, 0, 9, 9][dist.get_rank()]
    optimizers = adamw(model, eager)
    train(model, eager, placed, optimizers)

    # A rare feature may have no ids at all.
    batch = eager.batch(SAMPLES, 0)
    batch |= {"values": batch["values"][:0], "offsets": torch.zeros_like(batch["offsets"])}
    (due := eager(**batch)).backward()
    close(model.step(batch), due.detach())
    close(*({name: it.grad for name, it in own.named_parameters()} for own in (model, eager)))
    eager.zero_grad()

    # Only one rank has the sample, and all must stop.
    for wrong in (3, -1):
        batch = eager.batch(SAMPLES, 0)
        batch["one"][0] = wrong
        with pytest.raises(IndexError):
            eager(**batch)
        with pytest.raises(IndexError, match=r"tables\.1.* out of range"):
            model.step(batch)

    # A checkpoint, with the optimizer's state, goes from one placement to another.
    def state(module, optimizer):
        return {"model": module.state_dict(), "moment": optimizer.state[module.tables[0].weight]["exp_avg"]}

    checkpoint.save(state(model, optimizers[0]), checkpoint_id=folder)
    with torch.device("meta"):
        blank = Dlrm()
    blank = shardwise.parallelize(blank, other)
    loaded = {"model": blank.state_dict(), "moment": torch.zeros_like(blank.tables[0].weight)}
    checkpoint.load(loaded, checkpoint_id=folder)
    close(loaded, state(eager, optimizers[1]))
    blank.load_state_dict(eager.state_dict())
    train(blank, eager, other, [torch.optim.SGD(own.parameters(), lr=0.1) for own in (blank, eager)])

    model, eager = pair(Dlrm, sparse, True)
    kinds = (torch.optim.SparseAdam, torch.optim.Adagrad)
    optimizers = [kind(own.tables.parameters(), lr=0.1, eps=1e-2) for own in (model, eager) for kind in kinds]
    train(model, eager, sparse, [*optimizers[1::2]], compares_gradients=False)
    train(model, eager, sparse, [*optimizers[::2]], compares_gradients=False)

    for plan in wide_deep:
        model, eager = pair(WideDeep, plan)
        train(model, eager, plan, adamw(model, eager))


def test_placed_tables_train_as_in_one_process(tmp_path):
    (notes := tmp_path / "tables.toml").write_text(PLACEMENTS)
    placed, sparse = planned(Dlrm(), tables=notes), planned(Dlrm(sparse=True), tables=notes)
    assert [own.placement for own in placed.tables.placed] == ["rows", "repeated", "whole", "columns", "fields"]
    assert sparse.tables.optimizer == "sparse"
    other = planned(Dlrm(), random_plan, seed=1, table_optimizer="dense")
    wide_deep = [planned(WideDeep(), table_optimizer="dense"), planned(WideDeep(), recipe="dp=4")]
    assert ["tables" in plan.fields for plan in wide_deep] == [True, False]
    on_ranks(4, on_four, placed, other, sparse, wide_deep, tmp_path / "checkpoint")


@pytest.mark.parametrize("kind", [Dlrm, WideDeep])
@pytest.mark.parametrize("samples", [1, SAMPLES])
def test_random_placements_verify(kind, samples):
    verdict = shardwise.verify(kind(), kind.batch(samples, 0), cluster="cpu:4", table_optimizer="dense", random=3)
    assert verdict.plans == 4


def test_what_only_torchrec_runs_is_refused_and_exported(tmp_path):
    module = Dlrm()
    plan = planned(module, table_optimizer="rowwise-adagrad")
    with pytest.raises(shardwise.BadInputError, match=r"fused optimizer.*--to torchrec"):
        shardwise.parallelize(module, plan)
    text = plan.export("torchrec", tmp_path / "placement.json")
    assert (tmp_path / "placement.json").read_text() == text
    assert [own["num_embeddings"] for own in json.loads(text)["tables"]] == ROWS


def test_a_slice_of_one_sparse_row_touches_no_other():
    block = torch.zeros(8, 2)
    block.add_(sparse_rows(torch.tensor([1]), torch.ones(1, 8)[:, :2], 8))
    assert block.sum(1).tolist() == [0, 2, 0, 0, 0, 0, 0, 0]


class Counting(WideDeep):
    def forward(self, ids, weights):
        distinct, _ = torch.unique(ids, return_inverse=True)
        return self.deep(distinct).sum()


def test_distinct_ids_can_only_be_looked_up_and_expanded():
    with pytest.raises(shardwise.ShardwiseError, match=r"table\(distinct\)\[inverse\]"):
        planned(Counting())
