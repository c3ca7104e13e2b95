"""The edges of a parallel module: what users do to it besides training, and numbers that are easily lost."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

import shardwise
from ranks import on_ranks
from shardwise.planning import random_plan
from test_training import close, gradients


class Attending(nn.Module):
    def __init__(self, has_bias):
        super().__init__()
        torch.manual_seed(0)
        self.q, self.k, self.v = (nn.Parameter(torch.randn(2, 4, 5, 6)) for _ in range(3))
        self.bias = nn.Parameter(torch.randn(1, 4, 5, 5), requires_grad=has_bias)

    def forward(self, mask):
        scores = self.q @ self.k.transpose(2, 3) * 0.5
        return (scores + (self.bias + mask if self.bias.requires_grad else mask)).softmax(-1) @ self.v


@pytest.mark.parametrize("has_bias", [False, True])
def test_rows_that_left_padding_masks_entirely_have_the_eager_gradient(has_bias):
    is_seen = torch.ones(2, 1, 5, 5, dtype=torch.bool).tril()
    is_seen[0, ..., :2] = False
    mask = torch.where(is_seen, 0, torch.finfo(torch.float32).min)
    assert "Attention" in {own.kind for own in shardwise.plan(Attending(has_bias), mask, cluster="cpu:3").operators}
    assert shardwise.verify(Attending(has_bias), mask, cluster="cpu:3").largest_error < 1e-5


class Averaging(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.head = nn.Embedding(200, 8, padding_idx=0), nn.Linear(8, 5)
        self.register_buffer("average", torch.ones(8))
        self.register_buffer("weights", torch.rand(5))

    def forward(self, ids, labels):
        features = self.table(ids)
        self.average.mul_(0.999).add_(features.detach().mean(0) * 0.001)
        logits = self.head(features - self.average)
        return functional.cross_entropy(logits, labels, self.weights, label_smoothing=0.1)


BATCH = torch.arange(6), torch.arange(6) % 5


def in_bf16(plan):
    eager, model = Averaging(), shardwise.parallelize(Averaging(), plan)
    for _ in range(3):
        torch.testing.assert_close(model.step(BATCH), eager(*BATCH).detach(), rtol=0.02, atol=0)
    close(model.average, eager.average)


class Tabular(nn.Module):
    """Its input has a column of ids and one of coordinates, neither of which bf16 can hold, and a mask."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.norm = nn.Embedding(1000, 3), nn.LayerNorm(3)

    def forward(self, x, mask):
        return (self.table(x[:, 0].long()) + self.norm(x)) * (x[:, 1:2] * 3).sin() + (self.norm(x) + mask).softmax(-1)


TABLE = torch.arange(901.0, 913).view(4, 3), torch.full((4, 3), torch.finfo(torch.float32).min)


def in_fp32(plan):
    eager, model = Averaging(), shardwise.parallelize(Averaging(), plan)
    nn.init.normal_(eager.head.weight)
    model.load_state_dict(eager.state_dict())
    last_column = tuple(own[None, 1:4][:, -1] for own in BATCH)
    (due := eager(*last_column)).backward()
    close(model.step(last_column), due.detach())
    close(gradients(model), gradients(eager))

    with pytest.raises(shardwise.BadInputError, match="cannot be copied"):
        copy.deepcopy(model)
    loss = model(*BATCH)
    torch.optim.SGD(model.parameters()).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with model.head.bias.register_hook(torch.neg), pytest.raises(shardwise.BadInputError, match="gradient hook"):
        model.step(BATCH)
    with pytest.raises(RuntimeError, match="out of range"):
        model.step((torch.full((6,), -100), BATCH[1]))


def copies_what_is_given(plan):
    module = Averaging()
    module.head.to("meta")
    model = shardwise.parallelize(module, plan, init=lambda own: own.head.weight.copy_(own.table.weight[1:6]))
    close(model.head.weight, Averaging().table.weight[1:6])


class Indexing(nn.Module):
    def forward(self, x, subscripts, rows):
        return x[subscripts].index_add(0, rows, x)


def negative_indices(plan):
    model, x, ahead, back = shardwise.parallelize(Indexing(), plan), torch.eye(3), torch.arange(3), torch.arange(-3, 0)
    close(model(x, back, ahead), Indexing()(x, back, ahead))
    for module in (model, Indexing()):
        with pytest.raises((IndexError, RuntimeError), match="out of"):
            module(x, ahead, back)


def test_only_a_subscript_counts_from_the_end():
    batch = torch.eye(3), torch.arange(3), torch.arange(3)
    on_ranks(1, negative_indices, shardwise.plan(Indexing(), batch, cluster="cpu:1", inference=True, precision="fp32"))


def edges(mixed, exact, bare, tabular):
    found = shardwise.whole(shardwise.parallelize(Tabular(), tabular)(*TABLE))
    torch.testing.assert_close(found.float(), Tabular()(*TABLE), rtol=0, atol=0.05)
    close(shardwise.parallelize(nn.ReLU(), bare)(torch.arange(-2.0, 2)), torch.tensor([0.0, 0, 0, 1]))
    in_bf16(mixed)
    in_fp32(exact)
    copies_what_is_given(exact)


def test_the_edges_of_a_parallel_module():
    mixed = random_plan(Averaging(), BATCH, cluster="cpu:2", seed=0)
    exact = random_plan(Averaging(), BATCH, cluster="cpu:2", seed=1, precision="fp32")
    bare = shardwise.plan(nn.ReLU(), torch.zeros(4), cluster="cpu:2", inference=True, precision="fp32")
    on_ranks(2, edges, mixed, exact, bare, shardwise.plan(Tabular(), TABLE, cluster="cpu:2"))
