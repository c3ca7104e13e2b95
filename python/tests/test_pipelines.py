"""Stages, microbatches and recomputation on real processes, against the eager module in one."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.nn.utils import clip_grad_norm_

import shardwise
from models import gpt2, llama, resnet, text
from ranks import on_ranks
from shardwise.capture import Capture
from shardwise.planning import random_plan
from test_training import close, dropout_gradient, gradients, planned

SAMPLES, LENGTH = 8, 8
PIPELINE = "pp=2,dp=2,microbatch=1,recompute=full"


def tied():
    return llama(tie_word_embeddings=True, num_hidden_layers=4)


def batch_of(samples=SAMPLES, length=LENGTH, seed=0):
    """Under `PIPELINE`, the first microbatch of a large one has no label at all."""
    batch = text(samples, length, seed)
    batch["labels"][: 2 * (samples > 2)] = -100
    return batch


def plan_of(seed=None, **options):
    module, options = tied().module, {"cluster": "cpu:4", "precision": "fp32"} | options
    if seed is None:
        return shardwise.plan(module, batch_of(), **options)
    return random_plan(module, batch_of(), seed=seed, **options)


@pytest.fixture(scope="module")
def plan():
    """Its export is cached here, so that the ranks do not each make it."""
    plan = plan_of(recipe=PIPELINE)
    Capture.for_plan(plan.capture.module, plan)
    return plan


def same_gradients(model, eager, what=None):
    close(gradients(model), {name: eager.get_parameter(name).grad for name in gradients(model)}, what)


def both_step(model, eager, batch, what=None):
    due = eager(**batch).loss
    due.backward()
    close(model.step(batch), due.detach(), what)
    same_gradients(model, eager, what)


def sgd(module):
    return torch.optim.SGD(module.parameters(), lr=0.1, momentum=0.9)


def trained(plan, resumed, folder):
    eager, model = tied().module, shardwise.parallelize(tied().module, plan)
    optimizers = sgd(model), sgd(eager)

    def train(model, optimizers, shapes):
        for seed, shape in enumerate(shapes):
            both_step(model, eager, batch_of(*shape, seed), shape)
            close(*(clip_grad_norm_(own.parameters(), 0.1) for own in (model, eager)))
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        close(shardwise.full_state_dict(model), dict(eager.state_dict()))

    train(model, optimizers, [(SAMPLES, LENGTH), (5, 6), (2, 3)])
    with torch.no_grad():
        close(model.step(batch_of()), eager(**batch_of()).loss)
    assert all(gradient is None for gradient in gradients(model).values())
    with pytest.raises(shardwise.BadInputError, match=r"use model\.step\(batch\), or plan with stages=1"):
        model(**batch_of())

    def state(model, optimizer):
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer, options=flat), strict=True))

    flat = StateDictOptions(flatten_optimizer_state_dict=True)
    dcp.save(state(model, optimizers[0]), checkpoint_id=folder)
    other = shardwise.parallelize(tied().module, resumed)
    dcp.load(loaded := state(other, optimizer := sgd(other)), checkpoint_id=folder)
    set_state_dict(
        other, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"], options=flat
    )
    train(other, (optimizer, optimizers[1]), [(SAMPLES, LENGTH)])
    model.load_state_dict(eager.state_dict())
    both_step(model, eager, batch_of())
    return {name for name, _ in model.named_parameters()}


def test_two_stages_with_accumulation_and_recomputation_train_as_one_process(plan, tmp_path):
    assert (plan.pipeline.stages, plan.pipeline.microbatches) == (2, 4)
    assert any(own.recomputed for own in plan.operators)
    assert [own.stages for own in plan.parameters if "embed" in own.name] == [[0, 1]]
    assert (batch_of()["labels"][:2] == -100).all()
    listed = on_ranks(4, trained, plan, plan_of(recipe="pp=2,interleave=2,dp=2,zero=1,microbatch=2"), tmp_path)
    due = [{own.name for own in plan.parameters if stage in own.stages} for stage in (0, 1)]
    assert sorted(map(sorted, listed)) == sorted(map(sorted, due * 2))


def accumulated(plans):
    for what, plan in plans.items():
        eager, model = tied().module, shardwise.parallelize(tied().module, plan)
        # The second step adds to the gradients of the first.
        both_step(model, eager, batch_of(), what)
        both_step(model, eager, batch_of(5, 7, 1), what)
    # The last has one stage and one microbatch.
    for module in (model, eager):
        module(**batch_of()).loss.backward()
    same_gradients(model, eager)


def test_other_recipes_and_random_plans_add_up_the_gradients_of_one_process(plan):
    plans = {
        seed: plan_of(seed, stages=stages, microbatches=microbatches, recompute="full")
        for seed, stages, microbatches in [(0, 2, 3), (2, 4, 2)]
    }
    recipes = ["pp=2,cp=2,microbatch=3", "dp=4,zero=1,microbatch=1"]
    plans |= {recipe: plan_of(recipe=recipe) for recipe in [*recipes, "fsdp=2,tp=2,recompute=full"]}
    on_ranks(4, accumulated, plans)


def on_meta():
    with torch.device("meta"):
        return tied().module


def filled(plan, flat, folder):
    def across_stages(model):
        model.model.norm.weight.copy_(model.model.layers[0].self_attn.q_proj.weight[0])

    states = []
    for own in (plan, flat):
        torch.manual_seed(3)
        model = shardwise.parallelize(on_meta(), own, init=across_stages)
        states.append(shardwise.full_state_dict(model))
        close(model.lm_head.weight.detach(), states[0]["lm_head.weight"])
    close(*states)
    eager, model = tied().module, shardwise.parallelize(on_meta(), plan, weights=folder)
    both_step(model, eager, batch_of())
    assert bool(shardwise.full_state_dict(model, rank0_only=True)) == (dist.get_rank() == 0)


def running_statistics(plan):
    case = resnet()
    eager, model = copy.deepcopy(case.module), shardwise.parallelize(case.module, plan)
    both_step(model, eager, case.batch(6, 0, 1))
    close(dict(model.named_buffers()), dict(eager.named_buffers()))
    with torch.no_grad():
        close(model.eval().step(case.batch(3, 0, 2)), eager.eval()(**case.batch(3, 0, 2)).loss)


def state_and_dropout(filling, normed, dropping):
    filled(*filling)
    running_statistics(normed)
    dropout_gradient(dropping)


def test_values_buffers_and_dropout_masks_hold_across_stages(plan, tmp_path):
    tied().module.save_pretrained(tmp_path)
    filling = plan, plan_of(recipe="fsdp=4"), tmp_path
    normed = planned(resnet(), recipe="pp=2,dp=2,microbatch=3,recompute=full")
    dropping = planned(gpt2(dropout=0.3), recipe=PIPELINE)
    assert any(own.recomputed and own.kind == "Dropout" for own in dropping.operators)
    on_ranks(4, state_and_dropout, filling, normed, dropping)


class Dropping(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding.from_pretrained(torch.ones(4, 256), freeze=False)

    def forward(self, ids):
        return torch.nn.functional.dropout(self.table(ids), 0.5, self.training).sum()


def masks(plan):
    model = shardwise.parallelize(Dropping(), plan)
    loss, gradient = model.step(torch.arange(4)), shardwise.whole(model.table.weight.grad)
    close(loss, gradient.sum())
    return len(gradient.unique(dim=0))


def test_each_microbatch_draws_its_own_mask():
    plan = shardwise.plan(Dropping(), torch.arange(4), cluster="cpu:1", microbatches=4, precision="fp32")
    assert on_ranks(1, masks, plan) == [4]


def test_verify_plays_every_stage(plan):
    options = {"cluster": "cpu:4", "stages": 2, "microbatches": 3, "recompute": "full"}
    assert shardwise.verify(tied().module, batch_of(), random=2, **options).largest_error < 1e-5
