"""Mixtures of experts against the eager module in one process."""

import copy

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional

import shardwise
from models import VOCABULARY, Case, built, mixtral, text
from ranks import on_ranks
from test_training import LENGTH, SAMPLES, close, gradients, planned


def kinds(plan, kind):
    return [operator for operator in plan.operators if operator.kind == kind]


def train(plans):
    same = torch.full((SAMPLES, LENGTH), 5)
    batches = [text(3, 5, 1), text(SAMPLES, LENGTH, 2) | {"input_ids": same, "labels": same}]
    for number, plan in enumerate(plans):
        module = mixtral(num_hidden_layers=1).module
        eager = copy.deepcopy(module)
        model = shardwise.parallelize(module, plan)
        for step, batch in enumerate(batches):
            model.zero_grad()
            eager.zero_grad()
            due = eager(**batch).loss
            due.backward()
            close(model.step(batch), due.detach(), (number, step))
            close(gradients(model), gradients(eager), (number, step))
        # Equal ids all go to the same two experts, and the other four get no token.
        assert eager.model.layers[0].mlp.experts.down_proj.grad.flatten(1).any(1).sum() == 2


def test_mixtral_matches_the_eager_module():
    case = mixtral(num_hidden_layers=1)
    recipes = ["dp=4,ep=4", "fsdp=4,ep=2", "dp=2,tp=2,ep=2,microbatch=2,recompute=full"]
    plans = [planned(case, recipe=recipe) for recipe in recipes]
    for plan in plans:
        assert ["batch to experts" in operator.cuts for operator in kinds(plan, "Experts")] == [True]
    on_ranks(4, train, plans)


def gpt_oss():
    sizes = {"hidden_size": 16, "intermediate_size": 12, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = sizes | {"head_dim": 8, "num_local_experts": 4, "num_experts_per_tok": 2, "num_hidden_layers": 1}
    return Case(built(transformers.GptOssForCausalLM, **config, vocab_size=VOCABULARY, initializer_range=0.2), text)


@pytest.mark.parametrize(
    ("build", "kind", "count"),
    [
        (lambda: mixtral(experts_implementation="batched_mm", num_hidden_layers=1), "Experts", 1),
        (gpt_oss, "GroupedMatMul", 2),
    ],
)
def test_other_forms_are_recognised_and_verified(build, kind, count):
    module, batch = build().module, text(4, 6, 0)
    plan = shardwise.plan(module, batch, cluster="cpu:4")
    assert (len(kinds(plan, kind)), len(kinds(plan, "TopK")), plan.without_rule) == (count, 1, [])
    shardwise.verify(module, batch, cluster="cpu:4", recipe="dp=4,ep=2", random=2)


class Routed(nn.Module):
    """The ids are given, and the matrices are gathered for each token."""

    def __init__(self, gated):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.gated = nn.Linear(4, 4), gated
        self.scores = nn.Linear(4, 2)
        self.gate, self.up, self.down = (nn.Parameter(torch.randn(3, *own)) for own in ((4, 5), (4, 5), (5, 4)))

    def forward(self, x, ids):
        tokens = self.embed(x)
        hidden = functional.softplus(torch.einsum("ti,taio->tao", tokens, self.gate[ids]))
        if self.gated:
            hidden = hidden * torch.einsum("ti,taio->tao", tokens, self.up[ids])
        rows = torch.einsum("tao,taoi->tai", hidden, self.down[ids])
        return (rows * self.scores(x)[..., None]).sum(1).square().mean()


@pytest.mark.parametrize(
    ("gated", "trained"), [(True, "*"), (False, "*"), (True, "scores.*"), (True, "down"), (True, "embed.*")]
)
def test_any_of_the_inputs_may_be_trained(gated, trained):
    module, batch = Routed(gated), {"x": torch.randn(7, 4), "ids": torch.randint(-3, 3, (7, 2))}
    assert len(kinds(shardwise.plan(module, batch, cluster="cpu:4"), "Experts")) == 1
    shardwise.verify(module, batch, cluster="cpu:4", recipe="dp=4,ep=2", random=2, trainable=[trained])


def refuse_id(plan):
    model = shardwise.parallelize(Routed(True), plan)
    # Only one rank has the token. All must stop, also those that exchange no rows with it.
    for wrong in (3, -4):
        ids = torch.zeros(7, 2, dtype=torch.int64)
        ids[0, 0] = wrong
        with pytest.raises(shardwise.BadInputError, match="out of range: there are 3"):
            model.step({"x": torch.randn(7, 4), "ids": ids})
    model.zero_grad()
    eager, batch = Routed(True), {"x": torch.randn(7, 4), "ids": ids.clamp(0)}
    (due := eager(**batch)).backward()
    close(model.step(batch), due.detach())
    close(gradients(model), gradients(eager))


def test_an_id_out_of_range_is_an_error():
    batch = {"x": torch.randn(7, 4), "ids": torch.zeros(7, 2, dtype=torch.int64)}
    on_ranks(4, refuse_id, shardwise.plan(Routed(True), batch, cluster="cpu:4", recipe="dp=4,ep=2", precision="fp32"))
