"""Training on real processes against the eager module in one."""

import copy
from collections import Counter
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers
from torch._inductor import config as inductor
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

import shardwise
from models import MODELS, gpt2, llama, resnet
from ranks import on_ranks, torchrun
from shardwise.capture import Capture
from shardwise.planning import random_plan

SAMPLES, LENGTH = 6, 9


def planned(case, seed=None, cluster="cpu:4", **options):
    """The exports are cached here, so that the ranks do not each make them."""
    options = {"cluster": cluster, "loss": case.loss, "precision": "fp32"} | options
    batch = case.batch(SAMPLES, LENGTH, 0)
    plan = (
        shardwise.plan(case.module, batch, **options)
        if seed is None
        else random_plan(case.module, batch, seed=seed, **options)
    )
    Capture.for_plan(case.module, plan)
    return plan


def eager_loss(case, module, batch):
    if case.loss is None:
        return module(**batch).loss
    return case.loss(module(**{key: value for key, value in batch.items() if key != "noise"}), batch)


def adamw(module):
    # With the usual epsilon, rounding noise in a gradient that is zero becomes a full step.
    return torch.optim.AdamW(module.parameters(), lr=1e-2, eps=1e-2)


def close(found, due, what=None):
    torch.testing.assert_close(shardwise.whole(found), due, rtol=1e-5, atol=1e-5, msg=lambda text: f"{what}: {text}")


def gradients(module):
    return {name: parameter.grad for name, parameter in module.named_parameters()}


def train(name, plans, build=MODELS.__getitem__):
    for number, plan in enumerate(plans):
        case = build(name)()
        eager = copy.deepcopy(case.module)
        model = shardwise.parallelize(case.module, plan, loss=case.loss)
        # DTensor takes seconds to work out its rules for AdamW and clipping, so random plans of most models do without.
        is_full = number == 0 or name in ("llama", "gpt2")
        optimizers = [adamw(own) if is_full else torch.optim.SGD(own.parameters(), lr=0.1) for own in (model, eager)]
        for step, (samples, length) in enumerate([(SAMPLES, LENGTH), (3, 5), (5, 8)]):
            batch = case.batch(samples, length, step)
            due = eager_loss(case, eager, batch)
            due.backward()
            close(model.step(plan.local(batch) if step == 2 else batch), due.detach(), (number, step))
            close(gradients(model), gradients(eager), (number, step))
            if is_full:
                close(
                    *(torch.nn.utils.clip_grad_norm_(own.parameters(), 1.0) for own in (model, eager)), (number, step)
                )
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        close(shardwise.full_state_dict(model), dict(eager.state_dict()), number)


@pytest.mark.parametrize("name", MODELS)
def test_three_steps_match_the_eager_module(name):
    case = MODELS[name]()
    on_ranks(4, train, name, [planned(case), planned(case, 1), planned(case, 2, mesh=[2, 2])])


def call_and_backward(plan):
    case = llama()
    eager, batch = copy.deepcopy(case.module), case.batch(4, 7, 1)
    model = shardwise.parallelize(case.module, plan)
    for module in (model, eager):
        # Two passes are open at once, one of them through the logits, and their gradients add up.
        first, second = module(**batch), module(**case.batch(1, 3, 2))
        first.loss /= 2
        (first.loss + shardwise.whole(second.logits).square().mean()).backward()
    close(gradients(model), gradients(eager))
    with torch.no_grad():
        close(model.eval()(**batch).logits, eager.eval()(**batch).logits)
        close(model.step(batch), eager(**batch).loss)
    close(gradients(model), gradients(eager))


def test_a_call_and_backward_work_as_in_eager():
    on_ranks(4, call_and_backward, planned(llama(), recipe="fsdp=2,tp=2,sp=1"))


def packed(samples, length, seed):
    ids = torch.randint(3, 60, (samples, length), generator=torch.Generator().manual_seed(seed))
    positions = torch.stack([torch.arange(length) % (row + 2) for row in range(samples)])
    return {"input_ids": ids, "position_ids": positions, "labels": ids.masked_fill(positions == 0, -100)}


def packed_llama():
    case = llama(use_cache=False)
    case.batch = packed
    return case


def test_packed_sequences_do_not_see_each_other():
    on_ranks(4, train, "packed", [planned(packed_llama(), 3)], {"packed": packed_llama}.get)


def batch_norm_in_eval_mode(plan):
    case = resnet()
    eager, batch = copy.deepcopy(case.module), case.batch(SAMPLES, 0, 1)
    model = shardwise.parallelize(case.module, plan)
    model.step(batch)
    eager(**batch)
    with torch.no_grad():
        close(model.eval()(**batch).logits, eager.eval()(**batch).logits)


def test_eval_reads_the_running_statistics():
    on_ranks(4, batch_norm_in_eval_mode, planned(resnet(), recipe="dp=4"))


class Dropping(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.ones(512))

    def forward(self, x):
        return torch.nn.functional.dropout(x * self.scale, 0.5, self.training)


def dropout_masks(plan):
    torch.manual_seed(dist.get_rank())
    model, x = shardwise.parallelize(Dropping(), plan), torch.ones(2, 512)
    first, second = model(x), model(x)
    shardwise.whole(first).sum().backward()
    close(model.scale.grad, shardwise.whole(first).detach().sum(0))
    close(model.eval()(x), x)
    return [own.to_local().flatten().tolist() for own in (first, second)]


def test_dropout_is_equal_across_repeats_and_differs_across_shards_and_steps():
    pins = {"dropout": [[2, 1]]}
    plan = shardwise.plan(Dropping(), torch.ones(2, 512), cluster="cpu:4", mesh=[2, 2], pins=pins, precision="fp32")
    masks = Counter(tuple(mask) for rank in on_ranks(4, dropout_masks, plan) for mask in rank)
    assert list(masks.values()) == [2] * 4
    assert all(set(mask) == {0, 2} and 200 < mask.count(0) < 312 for mask in masks)


def dropout_gradient(plan):
    case = gpt2(dropout=0.3)
    model, batch = shardwise.parallelize(case.module, plan), case.batch(SAMPLES, LENGTH, 0)

    def loss():
        torch.manual_seed(5)
        return model.step(batch)

    loss()
    slope, losses = shardwise.whole(torch.nn.utils.get_total_norm(gradients(model).values())) ** 2, []
    with torch.no_grad():
        for change in (1e-3, -2e-3):
            for parameter in model.parameters():
                parameter += change * parameter.grad
            losses.append(loss())
    assert float(losses[0] - losses[1]) / 2e-3 == pytest.approx(float(slope), rel=2e-3)


def test_the_gradient_under_dropout_is_that_of_the_masks_that_were_drawn():
    on_ranks(4, dropout_gradient, planned(gpt2(dropout=0.3), 4, mesh=[2, 2]))


def mixed_precision(plan):
    case = llama()
    eager, batch = copy.deepcopy(case.module), case.batch(SAMPLES, LENGTH, 0)
    model = shardwise.parallelize(case.module, plan)
    due = eager(**batch).loss
    due.backward()
    assert 0 < abs(model.step(batch) - due) < 0.01
    assert model.model.norm.weight.grad is None
    assert model.model.norm.weight.dtype == torch.bfloat16
    optimizer = adamw(model)
    optimizer.step()
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            exact = eager.get_parameter(name).grad
            assert (shardwise.whole(parameter.grad) - exact).norm() < 0.03 * exact.norm(), name
            moment = optimizer.state[parameter]["exp_avg"]
            assert isinstance(moment, DTensor) and moment.dtype == torch.float32
            assert moment.to_local().numel() < moment.numel() / 3


def test_bf16_keeps_sharded_fp32_state_for_what_is_trained():
    on_ranks(4, mixed_precision, planned(llama(), precision="bf16", recipe="fsdp=4", freeze=["model.norm.*"]))


class Collectives(TorchDispatchMode):
    """The bytes that enter each kind of collective."""

    KINDS = {  # noqa: RUF012
        "_allgather_base_": ("all_gather", 1),
        "_reduce_scatter_base_": ("reduce_scatter", 1),
        "allreduce_": ("all_reduce", 0),
        "alltoall_base_": ("all_to_all", 1),
    }

    def __init__(self):
        super().__init__()
        self.bytes = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if "c10d" in function.namespace:
            kind, place = self.KINDS[function.overloadpacket.__name__]
            self.bytes[kind] += sum(own.nbytes for own in (args[place] if kind == "all_reduce" else [args[place]]))
        return function(*args, **(kwargs or {}))


def even_llama():
    return llama(vocab_size=68, intermediate_size=56, num_key_value_heads=4)


def issued(plans):
    found = []
    for plan in plans:
        case = even_llama()
        model, batch = shardwise.parallelize(case.module, plan), case.batch(8, 8, 0)
        with Collectives() as forward, torch.no_grad():
            model.step(batch)
        with Collectives() as both:
            model.step(batch)
        found.append([forward.bytes, both.bytes - forward.bytes])
    return found


def test_a_step_issues_the_collectives_of_the_plan():
    case = even_llama()
    model, batch = case.module, case.batch(8, 8, 0)
    recipes = [None, "dp=4", "fsdp=4", "fsdp=4,zero=2", "dp=2,fsdp=2", "tp=4", "fsdp=2,tp=2,sp=1"]
    plans = [shardwise.plan(model, batch, cluster="h100:4", recipe=recipe) for recipe in recipes]
    plans += [random_plan(model, batch, cluster="h100:4", seed=seed) for seed in range(4)]
    Capture.for_plan(model, plans[0])
    for plan, found in zip(plans, on_ranks(4, issued, plans)[0], strict=True):
        due = [Counter(), Counter()]
        for hop in (hop for hop in plan.routes if hop.kind not in ("slice", "zero")):
            due[hop.backward]["all_to_all" if hop.kind == "permute" else hop.kind] += hop.bytes
        assert found == due, plan.recipe


def refusals(plan, other, smaller):
    case, rank = llama(), dist.get_rank()
    with pytest.raises(shardwise.BadInputError, match="different plans"):
        shardwise.parallelize(case.module, other if rank == 2 else plan)
    with pytest.raises(shardwise.BadInputError, match="for 2 devices, but 4 processes"):
        shardwise.parallelize(case.module, smaller)
    with pytest.raises(shardwise.BadInputError, match=r"another model: .*\[6, 9, 54\].*\[6, 9, 50\]"):
        shardwise.parallelize(llama(intermediate_size=50).module, plan)
    early = adamw(case.module)
    model = shardwise.parallelize(case.module, plan)
    with pytest.raises(shardwise.BadInputError, match="make it afterwards"):
        early.step()
    with pytest.raises(shardwise.BadInputError, match=r"\[6, 10\], but the plan is for at most \[6, 9\]"):
        model.step(case.batch(SAMPLES, LENGTH + 1, 0))
    with pytest.raises(shardwise.BadInputError, match="different batches"):
        model.step(case.batch(SAMPLES, LENGTH, rank // 3))
    with pytest.raises(shardwise.BadInputError, match="at most" if rank == 1 else "another refused"):
        model.step(case.batch(SAMPLES + (rank == 1), LENGTH, 0))
    assert model.step(case.batch(SAMPLES, LENGTH, 0)) > 0


def test_all_ranks_refuse_together_and_can_go_on():
    case = llama()
    on_ranks(4, refusals, planned(case, recipe="fsdp=4"), planned(case, recipe="dp=4"), planned(case, cluster="cpu:2"))


def perceptron():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(6, 10), torch.nn.GELU(), torch.nn.LayerNorm(10), torch.nn.Linear(10, 3))


@inductor.patch({"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False, "compile_threads": 1})
def compiled(plan, batch):
    """Probing for vector instructions and precompiling their headers would take longer than all the rest."""
    eager, model = perceptron(), shardwise.parallelize(perceptron(), plan)
    for module in (torch.compile(model), eager):
        shardwise.whole(module(batch)).square().sum().backward()
    close(gradients(model), gradients(eager))
    return torch._dynamo.utils.counters["aot_autograd"]["total"]


def test_torch_compile_compiles_the_work_between_collectives():
    batch = torch.randn(4, 6)
    plan = shardwise.plan(perceptron(), batch, cluster="cpu:2", recipe="fsdp=2", precision="fp32")
    assert min(on_ranks(2, compiled, plan, batch)) >= 2


def test_the_example_trains_and_saves(tmp_path):
    script = Path(__file__).parents[2] / "examples/train_llama.py"
    status, printed, error = torchrun("--nproc-per-node=2", script, "--save", tmp_path, forks=False)
    assert status == 0, error
    losses = [float(line.split()[-1]) for line in printed.splitlines() if line.startswith("step ")]
    assert len(losses) == 20 and losses[-1] < losses[0] / 2
    ids = torch.arange(30)[None]
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path)(ids, labels=ids).loss < losses[0] / 2
