"""Programs whose ranks differ. Each runs on two ranks, and asserts what must come of it.

As a script, it runs them all on the ranks of `torchrun`.
"""

import copy
import io
import os
import sys
import tempfile
import threading
import time

import pytest
import torch
from torch import nn

import dtensor
import dtensor.checkpoint
import funcol
from dtensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from dtensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    fully_shard,
    infer_plan,
    parallelize_module,
)
from funcol import CollectiveMismatchError, ReplicaMismatchError, get_rank

PROGRAMS, ON_PROCESSES = [], []
PLAN = {"up": ColwiseParallel(), "down": RowwiseParallel()}


def program(function):
    PROGRAMS.append(function)
    return function


class Model(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.embed, self.norm, self.drop = nn.Embedding(11, 8), nn.LayerNorm(8), nn.Dropout(dropout)
        self.up, self.down, self.head = nn.Linear(8, 12), nn.Linear(12, 8), nn.Linear(8, 11)
        self.register_buffer("shift", torch.randn(8))

    def forward(self, tokens):
        x = self.drop(self.embed(tokens) + self.shift)
        return self.head(x + self.down(self.up(self.norm(x)).relu()))


def seeded(seed, make):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return make()


def batch(seed):
    return seeded(seed, lambda: torch.randint(11, (4, 5)))


def loss_of(model, tokens, labels=None):
    labels = tokens.roll(1, 1) if labels is None else labels
    return nn.functional.cross_entropy(model(tokens).flatten(0, 1), labels.flatten())


def train(model, seeds):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for seed in seeds:
        optimizer.zero_grad()
        loss_of(model, batch(seed)).backward()
        optimizer.step()
    return model


def assert_same_state(model, wanted):
    state = {
        name: value.full_tensor() if isinstance(value, DTensor) else value
        for name, value in model.state_dict().items()
    }
    torch.testing.assert_close(state, wanted.state_dict())


def split(mesh, plan=PLAN, **options):
    return parallelize_module(seeded(0, lambda: Model(**options)), mesh, plan)


def rows(mesh):
    return distribute_tensor(torch.arange(8.0).view(4, 2), mesh, [Shard(0)])


# Made true


@program
def a_model_with_no_seed_trains_as_the_first_ranks(mesh):
    own = seeded(get_rank(), Model)
    assert_same_state(
        train(parallelize_module(own, mesh, PLAN), range(3)), train(seeded(0, Model), range(3))
    )


@program
def so_does_one_that_is_fully_sharded(mesh):
    hybrid = dtensor.init_device_mesh("cpu", (2, 1))
    for data in (mesh, hybrid):
        model = fully_shard(seeded(get_rank(), Model), mesh=data)
        assert_same_state(train(model, range(3)), train(seeded(0, Model), range(3)))


@program
def the_source_may_be_another_rank(mesh):
    for shard in (
        lambda model: parallelize_module(model, mesh, PLAN, src_data_rank=1),
        lambda model: fully_shard(model, mesh=mesh, src_data_rank=1),
    ):
        assert_same_state(shard(seeded(get_rank(), Model)), seeded(1, Model))


@program
def a_partition_function_cuts_from_the_first_ranks_values(mesh):
    def by_rows(name, module, mesh):
        if name == "up":
            part = distribute_tensor(module.weight, mesh, [Shard(0)], src_data_rank=None)
            module.weight = nn.Parameter(part)

    model = dtensor.distribute_module(seeded(get_rank(), Model), mesh, by_rows)
    assert_same_state(model, seeded(0, Model))


@program
def weights_that_are_not_sent_are_checked(mesh):
    for shard in (
        lambda model: parallelize_module(model, mesh, PLAN, src_data_rank=None),
        lambda model: fully_shard(model, mesh=mesh, src_data_rank=None),
    ):
        model = seeded(0, Model)
        model.norm.weight.data[3] += 1e-7 * get_rank()
        shard(copy.deepcopy(model))
        model.shift[3] += get_rank()
        with pytest.raises(dtensor.ShardingError, match="'shift' differs between ranks 0 and 1"):
            shard(model)
        assert not any(isinstance(p, DTensor) for p in model.parameters())


@program
def sampling_and_dropout_agree_with_no_seed(mesh):
    def sampled(model):
        tokens = batch(0)
        for _ in range(4):
            tokens = torch.cat([tokens, model(tokens)[:, -1].softmax(-1).multinomial(1)], 1)
        return tokens

    plain = seeded(0, lambda: Model(dropout=0.3))
    torch.manual_seed(7 + get_rank())
    assert torch.equal(sampled(split(mesh, dropout=0.3)), seeded(7, lambda: sampled(plain)))


@program
def data_parallel_ranks_keep_their_generators(mesh):
    torch.manual_seed(7 + get_rank())
    fully_shard(seeded(0, Model), mesh=mesh)
    dtensor.distribute_module(seeded(0, Model), mesh)
    assert torch.equal(torch.rand(3), seeded(7 + get_rank(), lambda: torch.rand(3)))


@program
def a_plans_keys_may_come_in_any_order(mesh):
    def twins():
        return nn.ModuleDict({"a": nn.Linear(4, 4), "b": nn.Linear(4, 4)})

    plan = {name: ColwiseParallel() for name in ("ab" if get_rank() else "ba")}
    assert_same_state(parallelize_module(seeded(0, twins), mesh, plan), seeded(0, twins))


# Refused


@program
def dropout_after_an_extra_draw(mesh):
    model = split(mesh, dropout=0.3)
    if get_rank() == 0:
        torch.rand(1)
    with pytest.raises(ReplicaMismatchError):
        model(batch(0))


@program
def own_batches_under_tensor_parallelism(mesh):
    model = split(mesh)
    with pytest.raises(ReplicaMismatchError) as caught:
        model(batch(get_rank()))
    for words in ("aten.linear", "diverging.py:", "seeds", "sampler", "skip", "check_replicas()"):
        assert words in str(caught.value)
    assert "in the module 'up' (Linear)" in str(caught.value)
    torch.testing.assert_close(model(batch(0)), seeded(0, Model)(batch(0)))


@program
def a_skipped_batch(mesh):
    model = train(split(mesh), range(4))
    with pytest.raises(ReplicaMismatchError):
        train(model, [4 + get_rank()])


@program
def a_sampler_that_deals_by_rank(mesh):
    data = torch.cat([batch(seed) for seed in range(4)])
    sampler = torch.utils.data.DistributedSampler(data, 2, get_rank())
    model = split(mesh)
    with pytest.raises(ReplicaMismatchError):
        loss_of(model, next(iter(torch.utils.data.DataLoader(data, 4, sampler=sampler))))


@program
def reading_different_numbers(mesh):
    x = rows(mesh)
    leaves = [DTensor.from_local(torch.tensor(1.0), mesh, [Partial()]) for _ in range(2)]
    scaled = [(x * torch.full((2,), factor)).sum() for factor in (2.0, 3.0)]
    halves = [x.bfloat16(), x.bfloat16().neg()]
    for pair in ([x.sum(), x.square().sum()], leaves, scaled, [x[:, 0].sum(), x[:, 1].sum()]):
        with pytest.raises(CollectiveMismatchError, match="different tensors"):
            pair[get_rank()].item()
    with pytest.raises(CollectiveMismatchError, match="different tensors"):
        halves[get_rank()].sum()


@program
def a_write_that_one_rank_makes(mesh):
    for write in (lambda x: x.add_(1), lambda x: x.data.mul_(2), lambda x: x[:, 0].zero_()):
        x = rows(mesh)
        if get_rank() == 1:
            write(x)
        with pytest.raises(CollectiveMismatchError, match="different tensors"):
            x.full_tensor()


@program
def numbers_that_differ(mesh):
    x = rows(mesh)
    for result in (
        lambda: x * (0.5 + get_rank()),
        lambda: x / (2 + get_rank()),
        lambda: torch._foreach_mul([x], [0.5 + get_rank()])[0],
        lambda: dtensor.full((4,), get_rank(), device_mesh=mesh, placements=[Shard(0)]),
    ):
        with pytest.raises(CollectiveMismatchError):
            result().full_tensor()


@program
def units_of_equal_size_that_ranks_call_in_turn(mesh):
    experts = [fully_shard(nn.Linear(4, 4), mesh=mesh) for _ in range(2)]
    for pair in (experts, [copy.deepcopy(experts[0]) for _ in range(2)]):
        with pytest.raises(CollectiveMismatchError, match="different tensors"):
            pair[get_rank()](torch.ones(4))


@program
def parts_that_do_not_fit(mesh):
    x = DTensor.from_local(torch.ones(3 - get_rank(), 2), mesh, [Shard(0)])
    with pytest.raises(CollectiveMismatchError, match="shape="):
        x.mean(0).full_tensor()
    own = torch.ones(2, dtype=[torch.float32, torch.int32][get_rank()])
    with pytest.raises(dtensor.ShardingError, match="different dtypes"):
        DTensor.from_local(own, mesh, [Shard(0)], run_check=True)


@program
def a_value_is_not_read_though_no_collective_comes(mesh):
    whole, own = dtensor.ones(3, device_mesh=mesh), torch.full((3,), float(get_rank()))
    reads = (lambda y: y.sum().item(), DTensor.tolist, DTensor.full_tensor)
    for read in (*reads, lambda y: torch.save(y, io.BytesIO())):
        for make in (lambda: whole + own, lambda: DTensor.from_local(own, mesh, [Replicate()])):
            with pytest.raises(ReplicaMismatchError):
                read(make())


@program
def nor_is_it_saved(mesh):
    with tempfile.TemporaryDirectory() as own:
        folder = funcol.broadcast(torch.tensor(list(own.encode())), 0, mesh.ranks).tolist()
        for change in (
            lambda x: x.mul_(torch.full((2,), 1.0 + get_rank())),
            lambda x: x.mul_(1.0 + get_rank()),
            lambda x: x.neg_() if get_rank() else x,
        ):
            with pytest.raises(CollectiveMismatchError):
                dtensor.checkpoint.save({"x": change(rows(mesh))}, bytes(folder).decode())


@program
def a_gradient_that_is_not_replicated(mesh):
    x = rows(mesh).requires_grad_()
    (x.full_tensor() * (1 + get_rank())).sum().backward()
    with pytest.raises(ReplicaMismatchError):
        x.grad.full_tensor()


@program
def calls_of_different_dtypes_on_the_legacy_back_end(mesh):
    own = torch.ones(2, dtype=[torch.float32, torch.int32][get_rank()])
    with funcol.use_backend("legacy"):
        with pytest.raises(CollectiveMismatchError, match="int32"):
            funcol.wait_tensor(funcol.all_reduce(own, "sum", mesh.ranks))
        with pytest.raises(ReplicaMismatchError):
            split(mesh)(batch(get_rank()))


# No false alarm


@program
def one_call_from_different_lines(mesh):
    if get_rank() == 0:
        x = DTensor.from_local(torch.ones(2), mesh, [Shard(0)])
        total = (x * torch.ones(4)).sum().item()
    else:
        x = DTensor.from_local(torch.ones(2), mesh, [Shard(0)])
        total = (x * torch.ones(4)).sum().item()
    assert total == 4


@program
def local_work_of_one_rank(mesh):
    x, ones = rows(mesh), torch.ones(2)
    for step in range(4):
        if get_rank() == step % 2:
            (x * torch.randn(2) + 0.25 * step).to_local()
            x.detach().t().clone()
            DTensor.from_local(torch.ones(2, 2), mesh, [Shard(0)]).relu()
        y = DTensor.from_local(torch.ones(2, 2), mesh, [Shard(0)])
        assert (x * ones + y).sum().item() == 36


@program
def one_rank_alone_reads_a_replicated_value(mesh):
    whole = dtensor.ones(3, device_mesh=mesh)
    for step in range(3):
        total = (whole * torch.full((3,), step)).sum()
        if get_rank() == 0:
            assert total.item() == 3 * step
        assert rows(mesh).sum().item() == 28


@program
def one_rank_alone_counts_operations(mesh):
    from torch.utils.flop_counter import FlopCounterMode

    model = split(mesh)
    if get_rank() == 0:
        with FlopCounterMode(display=False):
            train(model, [0])
    else:
        train(model, [0])
    assert_same_state(train(model, [1, 2]), train(seeded(0, Model), range(3)))
    with pytest.raises(ReplicaMismatchError):
        model(batch(get_rank()))


@program
def values_that_are_not_finite_or_not_read(mesh):
    x, odd = rows(mesh), torch.tensor([float("nan"), float("-inf")])
    assert (x + odd).full_tensor()[:, 0].isnan().all()
    rubbish = torch.full((4, 4), float(get_rank()))
    assert torch.addmm(rubbish, x, torch.ones(2, 4), beta=0).sum().item() == 112
    assert rubbish.clone()[:, :2].copy_(x).sum().item() == 28
    assert DTensor.from_local(rubbish, mesh).fill_(2).sum().item() == 32
    own_part = distribute_tensor(rubbish * 0 + get_rank(), mesh, [Shard(0)], src_data_rank=None)
    assert own_part.sum().item() == 8


@program
def own_batches_under_fully_shard(mesh):
    model, plain = fully_shard(seeded(0, Model), mesh=mesh), seeded(0, Model)
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.1)
    for step in range(3):
        optimizer.zero_grad()
        loss_of(plain, torch.cat([batch(2 * step), batch(2 * step + 1)])).backward()
        optimizer.step()
    assert_same_state(train(model, range(get_rank(), 6, 2)), plain)


@program
def the_switch(mesh):
    with funcol.check_ranks(False):
        total = (rows(mesh) * torch.full((2,), get_rank())).sum().item()
    assert total == 22
    with pytest.raises(ReplicaMismatchError):
        (rows(mesh) * torch.full((2,), get_rank())).sum().item()


@program
def one_rank_alone_evaluates_hooks_and_wraps(mesh):
    def wrap(module, inputs, mesh):
        return DTensor.from_local(inputs[0], mesh, [Shard(0)])

    layer = dtensor.distribute_module(seeded(0, lambda: nn.Linear(2, 2)), mesh, input_fn=wrap)
    model = nn.Sequential(nn.Sequential(nn.Sequential(layer)))
    if get_rank() == 0:
        layer.register_full_backward_hook(lambda *grads: None)
    for _ in range(2):
        if get_rank() == 0:
            with torch.no_grad():
                model(torch.ones(3, 2))
            DTensor.from_local(torch.randn(2), mesh).neg()
        assert DTensor.from_local(torch.ones(2), mesh).sum().item() == 2
        model(torch.ones(3, 2, requires_grad=True)).sum().backward()
    assert layer.bias.grad.tolist() == [12, 12]
    with pytest.raises(ReplicaMismatchError):
        DTensor.from_local(torch.full((2,), 1.0 + get_rank()), mesh).sum().item()


@program
def equal_values_in_other_forms(mesh):
    row = torch.ones(2).expand(4, 2)
    own, zero = (row.contiguous(), -0.0) if get_rank() else (row, 0.0)
    assert (rows(mesh) * own + zero).sum().item() == 28


@program
def differences_that_might_hide(mesh):
    x, own, least = rows(mesh), get_rank(), torch.finfo(torch.float32).min
    model = fully_shard(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), mesh=mesh)
    model(torch.ones(4)).sum().backward()
    for make in (
        lambda: x[:, -1 - own],
        lambda: x.clamp(**{("min", "max")[own]: 3}),
        lambda: x.div(2, rounding_mode=(None, "floor")[own]),
        lambda: x + torch.tensor([least, own]),
        lambda: x + torch.tensor([0, float(("inf", "-inf")[own])]),
        lambda: model[own].weight.grad,
    ):
        with pytest.raises(CollectiveMismatchError):
            make().full_tensor()


@program
def differences_after_noise_in_the_last_bits(mesh):
    x = rows(mesh)
    assert (x * torch.full((2,), 1 + 2e-7 * get_rank())).sum().item() == pytest.approx(28)
    pair = [x * torch.full((2,), factor) for factor in (2.0, 3.0)]
    with pytest.raises(CollectiveMismatchError, match="different tensors"):
        pair[get_rank()].full_tensor()
    x.mul(0.5 + get_rank())
    with pytest.raises(ReplicaMismatchError, match="a different number"):
        x.full_tensor()


# With threads, or with the process group


@ON_PROCESSES.append
def two_threads_that_ranks_run_in_different_orders(mesh):
    model, outcomes = split(mesh), []

    def serve(index):
        time.sleep(0.2 * (index != get_rank()))
        try:
            outcomes.append(model(batches[index]))
        except CollectiveMismatchError:
            outcomes.append(None)

    batches = batch(0), batch(1)
    threads = [threading.Thread(target=serve, args=[index]) for index in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert outcomes == [None, None]


@ON_PROCESSES.append
def a_thread_of_one_rank_beside_the_main_thread_of_another(mesh):
    model, outcomes = split(mesh), []
    serve = threading.Thread(target=lambda: outcomes.append(model(batch(0))))
    if get_rank() == 0:
        serve.start()
        serve.join()
    else:
        serve.run()
    torch.testing.assert_close(outcomes, [seeded(0, Model)(batch(0))])


@ON_PROCESSES.append
def a_lone_read_before_a_barrier(mesh):
    total = (dtensor.ones(3, device_mesh=mesh) * torch.ones(3)).sum()
    if get_rank() == 1:
        assert total.item() == 3
    torch.distributed.barrier()


@ON_PROCESSES.append
def a_rank_that_was_late_for_one_read(mesh):
    whole = dtensor.ones(3, device_mesh=mesh)

    def read(factor):
        return (whole * torch.full((3,), factor)).sum().item()

    time.sleep(2.5 * get_rank())
    assert read(1) == 3
    torch.distributed.barrier()
    with pytest.raises(ReplicaMismatchError):
        read(get_rank())


def llama():
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=32, hidden_size=16, intermediate_size=24, num_hidden_layers=1,
        num_attention_heads=2, eos_token_id=None,
    )  # fmt: skip
    return transformers.LlamaForCausalLM(config)


def split_llama(mesh):
    model = seeded(0, llama)
    return parallelize_module(model, mesh, infer_plan(model, mesh, (batch(0),)))


@ON_PROCESSES.append
def generate_samples_one_text(mesh):
    options = {"do_sample": True, "max_new_tokens": 8}
    plain = seeded(0, llama)
    wanted = seeded(7, lambda: plain.generate(batch(0), **options))
    torch.manual_seed(7 + get_rank())
    assert torch.equal(split_llama(mesh).generate(batch(0), **options), wanted)


@ON_PROCESSES.append
def transformers_trainer_deals_batches_by_rank(mesh):
    import transformers

    data = [{"input_ids": row, "labels": row} for seed in range(4) for row in batch(seed)]
    with tempfile.TemporaryDirectory() as folder:
        options = transformers.TrainingArguments(
            folder, use_cpu=True, per_device_train_batch_size=2, max_steps=2, report_to=[]
        )
        trainer = transformers.Trainer(split_llama(mesh), options, train_dataset=data)
        with pytest.raises(ReplicaMismatchError, match="a sampler that deals batches by rank"):
            trainer.train()


def main(folder, hosts):
    """Each program starts a job of its own, since a job remembers how its ranks have differed."""
    dist = torch.distributed
    store, rank, size = next(dist.rendezvous("env://"))
    os.environ["FUNCOL_HOST"] = str(rank % int(hosts))
    for function in (*PROGRAMS, *ON_PROCESSES):
        own = dist.PrefixStore(function.__name__, store)
        dist.init_process_group("gloo", store=own, rank=rank, world_size=size)
        function(dtensor.init_device_mesh("cpu", (2,)))
        dist.barrier()
        dist.destroy_process_group()
        with open(f"{folder}/{rank}", "a") as passed:
            print(function.__name__, file=passed)


if __name__ == "__main__":
    main(*sys.argv[1:])
