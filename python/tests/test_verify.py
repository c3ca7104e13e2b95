"""`shardwise.verify`, and through it each operator's local kernel under random cuts."""

from unittest import mock

import pytest
import torch
from torch import nn

import shardwise
from models import gpt2, resnet
from ranks import on_ranks
from shardwise.planning import random_plan
from test_capture_numbers import FAMILIES, Functions
from test_training import close, gradients


class Trained(nn.Module):
    """Its operands are parameters, so that the functions are cut and have gradients."""

    def __init__(self, functions):
        super().__init__()
        torch.manual_seed(0)
        self.x, self.image = nn.Parameter(torch.randn(4, 6, 8)), nn.Parameter(torch.randn(2, 4, 8, 8))
        self.functions = Functions(functions)

    def forward(self, ids):
        # A scalar would be taken for the loss, and the rest left out.
        return [own[None] for own in self.functions(self.x, self.image, ids)]


@pytest.mark.parametrize("family", FAMILIES)
def test_kernels_give_pytorchs_outputs_and_gradients(family):
    module = Trained(FAMILIES[family])
    verdict = shardwise.verify(module, torch.randint(4, (4, 6)), cluster="cpu:6", random=6)
    assert verdict.largest_error < 1e-4


def test_ties_and_constants_have_pytorchs_gradients():
    def steps(x):
        """Its values are 0 and 1, and it has a gradient."""
        return (x > 1) + (x - x.detach())

    functions = [lambda x, *_: (steps(x).std(0), steps(x).clamp(steps(x[0]), steps(x[1]) + 2))]
    functions.append(lambda x, *_: steps(x).flatten().sort(stable=True, descending=True))
    assert shardwise.verify(Trained(functions), torch.zeros(4, 6), cluster="cpu:4").largest_error < 1e-5


@torch.library.custom_op("tests::gated", mutates_args=())
def gated(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return (x @ weight).tanh()


def _gated_backward(context, gradient):
    x, weight, output = context.saved_tensors
    gradient = gradient * (1 - output.square())
    return gradient @ weight.T, x.T @ gradient


gated.register_fake(lambda x, weight: x.new_empty(x.shape[0], weight.shape[1]))
gated.register_autograd(
    _gated_backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs, output)
)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.weight = nn.Linear(5, 8), nn.Parameter(torch.randn(8, 6))

    def forward(self, x):
        return gated(self.first(x), self.weight).square().mean()


def rules(folder, text):
    (folder / "gated.rules").write_text(f"tests.gated: {text}\n")
    return folder / "gated.rules"


def train_gated(plans):
    for plan in plans:
        eager, model = Gated(), shardwise.parallelize(Gated(), plan)
        optimizers = [torch.optim.SGD(own.parameters(), lr=0.5, momentum=0.9) for own in (eager, model)]
        for samples in (7, 2, 5):
            x = torch.randn(samples, 5)
            (due := eager(x)).backward()
            close(model.step(x), due.detach())
            close(gradients(model), gradients(eager))
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        close(shardwise.full_state_dict(model), dict(eager.state_dict()))


def test_an_operator_with_a_declared_rule_is_verified_and_trains(tmp_path):
    options = {"cluster": "cpu:4", "precision": "fp32", "rules": rules(tmp_path, "m k, k n -> m n | whole k")}
    x = torch.randn(7, 5)
    assert shardwise.verify(Gated(), x, **options).largest_error < 1e-5
    plans = [shardwise.plan(Gated(), x, **options), *(random_plan(Gated(), x, seed=it, **options) for it in range(3))]
    assert any(any(own.cuts) for plan in plans for own in plan.operators if own.kind == "tests.gated")
    on_ranks(4, train_gated, plans)


def test_a_wrong_rule_is_caught(tmp_path):
    with pytest.raises(shardwise.MismatchError, match=r"`loss` differs.*the rule declared for tests\.gated"):
        shardwise.verify(Gated(), torch.randn(7, 5), cluster="cpu:4", rules=rules(tmp_path, "m k, k n -> m n"))


def test_all_plans_share_one_export_even_if_it_cannot_be_cached():
    with mock.patch("shardwise.capture.export", wraps=shardwise.capture.export) as export:
        assert shardwise.verify(Gated(), torch.randn(7, 5), cluster="cpu:2", random=3).plans == 4
    assert export.call_count == 1


def test_the_batch_may_be_smaller_than_the_plans():
    assert shardwise.verify(Gated(), torch.randn(5, 5), cluster="cpu:2", dims={"batch": 8}).largest_error < 1e-5


def test_an_operator_without_a_rule_runs_repeated():
    assert shardwise.verify(Gated(), torch.randn(7, 5), cluster="cpu:3").tensors == 4


def test_the_module_is_left_as_it_was():
    for case, trains in ((resnet(), True), (gpt2(dropout=0.1), False)):
        before = {name: tensor.clone() for name, tensor in case.module.state_dict().items()}
        assert shardwise.verify(case.module, case.batch(3, 5, 0), cluster="cpu:2", random=0).training == trains
        torch.testing.assert_close(dict(case.module.state_dict()), before, rtol=0, atol=0)
        assert all(module.training for module in case.module.modules())
        assert all(parameter.grad is None for parameter in case.module.parameters())
