"""What a fully sharded module holds and when, how it is made and used, and what it refuses."""

import copy
import pickle
import weakref

import pytest
import torch
from oracle import S0, R, assert_same, collectives, on_mesh, place
from torch import nn

import dtensor
from dtensor import DTensor, Partial, ShardingError
from dtensor.parallel import (
    ColwiseParallel,
    FSDPModule,
    MixedPrecisionPolicy,
    RowwiseParallel,
    fully_shard,
    parallelize_module,
    register_fsdp_forward_method,
)


def stack():
    blocks = (nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4)) for _ in range(3))
    return nn.Sequential(*blocks)


def shard(model, mesh, **options):
    for module in (*model, model):
        fully_shard(module, mesh=mesh, **options)
    return model


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


def storage(tensor):
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).untyped_storage()


def compare(model, prepare, run=lambda model, x: model(x)):
    """Each of two ranks has half of a batch, and the loss is a mean."""
    x, reference = torch.randn(4, 4), copy.deepcopy(model)
    expected = run(reference, x)
    expected.square().mean().backward()

    def rank(mesh):
        own, index = prepare(copy.deepcopy(model), mesh), mesh.get_local_rank()
        output = run(own, x.chunk(2)[index])
        assert type(output) is torch.Tensor
        assert_same(output, expected.chunk(2)[index])
        output.square().mean().backward()
        assert_same(gradients(own), gradients(reference))
        assert_same(list(own.parameters()), list(reference.parameters()))

    on_mesh(rank)


@pytest.mark.parametrize("case", ["plain", "global", "frozen", "autocast"])
def test_one_unit_is_in_memory_at_a_time(case):
    model, x = stack().requires_grad_(case != "frozen"), torch.randn(2, 4)

    def rank(mesh):
        own, held, counts = shard(copy.deepcopy(model), mesh), [], []

        def count(*_):
            counts.append(sum(reference() is not None for reference in held))

        class Probe(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x, layer):
                ctx.layer = layer
                return x.clone()

            @staticmethod
            def backward(ctx, grad):
                held.append(weakref.ref(storage(ctx.layer.weight)))
                count()
                return grad, None

        def note(layer, args, output):
            node = output.grad_fn  # Under autocast, it has a copy of the weight.
            saved = node.saved_tensors[1].t() if case == "global" else node._saved_mat2
            assert saved.shape == (4, 6)
            held.append(weakref.ref(storage(saved)))
            del saved
            count()
            return Probe.apply(output, layer)

        for block in own:
            block[0].register_forward_hook(note)
        with torch.autocast("cpu", torch.bfloat16, enabled=case == "autocast"):
            output = own(place(x, mesh, S0 if case == "global" else None).requires_grad_())
        count()
        output.sum().backward(retain_graph=True)
        count()
        return counts

    forward = [0, 0, 0] if case == "autocast" else [1, 1, 1]
    assert on_mesh(rank) == [[*forward, 0, 1, 1, 1, 0]] * 2


def test_tensor_parallelism_adds_only_its_own_all_reduces():
    model, x = stack(), torch.randn(4, 4)

    def rank(mesh):
        plan = {"*.0": ColwiseParallel(), "*.2": RowwiseParallel()}
        own = shard(parallelize_module(copy.deepcopy(model), mesh["tp"], plan), mesh["dp"])
        assert own[0][0].weight.placements == (S0, S0)
        assert own[0][0].weight.split_order == (1, 0)
        batch = place(x, mesh["dp"], S0)
        return collectives(lambda: own(batch).backward(batch))[1]

    expected = {"all_gather_into_tensor": 6, "reduce_scatter_tensor": 3, "all_reduce": 3 + 2}
    assert on_mesh(rank, (2, 2), ("dp", "tp")) == [expected] * 4


def test_a_model_on_the_meta_device():
    model = stack()
    model[2][0].weight = model[0][0].weight

    def prepare(own, mesh):
        own = copy.deepcopy(model).to("meta")
        own[2][0].weight = own[0][0].weight
        shard(own, mesh)
        assert all(parameter.is_meta for parameter in own.parameters())
        own(torch.empty(2, 4, device="meta")).sum().backward()
        own.zero_grad()
        own.to_empty(device="cpu").load_state_dict(model.state_dict())
        assert own[2][0].weight is own[0][0].weight
        return own

    compare(model, prepare)


def test_copies_and_conversions():
    def prepare(own, mesh):
        own = pickle.loads(pickle.dumps(copy.deepcopy(shard(own, mesh)))).double().float()
        own.load_state_dict(copy.deepcopy(own.state_dict()), assign=True)
        assert isinstance(own, FSDPModule)
        assert type(own[:2]) is nn.Sequential
        return own

    compare(stack(), prepare)


def test_layers_and_methods_that_are_called_directly():
    compare(stack(), shard, lambda model, x: model[1][0](model[0].forward(x)))

    def prepare(own, mesh):
        register_fsdp_forward_method(fully_shard(own, mesh=mesh), "forward")
        return own

    compare(nn.Linear(4, 3), prepare, lambda model, x: model.forward(x))


def test_writes_to_a_gathered_parameter_are_kept():
    class Clamped(nn.Linear):
        def forward(self, x):
            with torch.no_grad():
                self.weight.clamp_(-0.1, 0.1)
            return super().forward(x)

    compare(nn.Sequential(nn.Linear(4, 4), Clamped(4, 3)), shard)


def test_an_output_may_alias_a_parameter():
    class Positions(nn.Linear):
        def forward(self, x):
            return self.weight[1]

    model = nn.Sequential(Positions(4, 3, bias=False))
    compare(model, shard, lambda model, x: model(x) * x)


def test_ranks_may_use_different_parameters():
    class Experts(nn.ModuleList):
        def forward(self, x, index):
            return self[index](x).sum()

    model, x = Experts(nn.Linear(4, 3) for _ in range(3)), torch.randn(2, 4)
    reference = copy.deepcopy(model)
    (reference(x[0], 0) + reference(x[1], 1)).backward()

    def rank(mesh):
        own, index = fully_shard(copy.deepcopy(model), mesh=mesh), mesh.get_local_rank()
        own.set_gradient_divide_factor(1)
        own(x[index], index).backward()
        assert_same(gradients(own), gradients(reference))

    on_mesh(rank)


def test_a_unit_that_the_last_micro_batch_skips_is_still_reduced():
    class Prefix(nn.Sequential):
        def forward(self, x, depth):
            for block in list(self)[:depth]:
                x = block(x)
            return x.mean()

    model, x = Prefix(*stack()), torch.randn(2, 4)
    reference = copy.deepcopy(model)
    (reference(x, 3) + reference(x, 1)).backward()

    def rank(mesh):
        own = shard(copy.deepcopy(model), mesh)
        for depth in (3, 1):
            own.set_requires_gradient_sync(depth == 1)
            own(x[mesh.get_local_rank()], depth).backward()
        assert_same(gradients(own), gradients(reference))

    on_mesh(rank)


def test_unshard_inference_and_failures_leave_the_shards():
    model, x = stack(), torch.randn(2, 4)

    def rank(mesh):
        ignored = (own := copy.deepcopy(model))[1][0].bias
        with mesh:
            shard(own, None, ignored_params={ignored})
        before = list(map(id, own.parameters()))
        assert own[1][0].bias is ignored
        own[0].unshard(async_op=True).wait()
        assert type(own[0][0].weight) is nn.Parameter
        assert_same(own[0][0].weight, model[0][0].weight)
        assert isinstance(own.state_dict()["0.0.weight"], DTensor)
        own[0].unshard()
        with torch.inference_mode():
            assert_same(own(x), model(x))
            assert_same(own(place(x, mesh, S0)), model(x))
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            own(x[:, :3])
        assert list(map(id, own.parameters())) == before

    on_mesh(rank)


@pytest.mark.parametrize("how", ["fused", "foreach", "data"])
def test_kept_parameters_are_never_stale(how):
    model, x = stack(), torch.randn(2, 4)

    def steps(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.1, **{} if how == "data" else {how: True})
        for _ in range(4):
            (output := model(x)).sum().backward()
            if how == "data":
                model[0][0].weight.data.mul_(2)
                model[1][0].weight.data = model[1][0].weight.data * 2
            else:
                optimizer.step()
        return output

    def rank(mesh):
        own = shard(copy.deepcopy(model), mesh)
        own.set_reshard_after_backward(False)
        assert_same(steps(own), expected)

    expected = steps(copy.deepcopy(model))
    on_mesh(rank)


@pytest.mark.parametrize("written", ["parameter", "activation"])
def test_a_write_before_backward_raises_as_on_one_device(written):
    def rank(mesh):
        own, x = shard(stack(), mesh), torch.randn(2, 4)
        loss = own(x).sum()
        with torch.no_grad():
            (x if written == "activation" else own[1][0].weight).add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()

    on_mesh(rank)


def test_pytorchs_policies_and_the_default_mesh():
    from torch.distributed import fsdp

    def rank(mesh):
        policy = fsdp.MixedPrecisionPolicy(torch.bfloat16, output_dtype=torch.float64)
        own = fully_shard(nn.Linear(4, 3), mp_policy=policy, offload_policy=fsdp.CPUOffloadPolicy())
        assert own.weight.device_mesh == mesh
        assert own(torch.ones(4)).dtype == torch.float64

    on_mesh(rank)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reshard_after_forward": 3}, "divides 2"),
        ({"shard_placement_fn": lambda p: dtensor.Shard(1)}, "'0.0.bias'.*out of range"),
        ({"shard_placement_fn": lambda p: Partial()}, "shard_placement_fn gave"),
        ({"mp_policy": MixedPrecisionPolicy(torch.int8)}, "floating-point"),
        ({"offload_policy": "disk"}, "stay on the mesh's device"),
    ],
)
def test_a_bad_argument_leaves_the_model_unchanged(options, message):
    def rank(mesh):
        own = stack()
        with pytest.raises(ShardingError, match=message):
            fully_shard(own, mesh=mesh, **options)
        assert not any(isinstance(parameter, DTensor) for parameter in own.parameters())

    on_mesh(rank)


def test_misuse():
    def rank(mesh):
        with pytest.raises(ShardingError, match="never called"):
            fully_shard(nn.ModuleList(stack()), mesh=mesh)
        with pytest.raises(ShardingError, match="different dimensions"):
            fully_shard(parallelize_module(nn.Linear(4, 4), mesh, ColwiseParallel()), mesh=mesh)
        own = fully_shard(stack(), mesh=mesh)
        with pytest.raises(ShardingError, match="from the inside out"):
            fully_shard(own[0], mesh=mesh)
        with pytest.raises(ShardingError, match=r"Linear\.bias is a Tensor that came after"):
            torch.func.functional_call(
                own, {"0.0.bias": torch.ones(6)}, place(torch.ones(4), mesh, R)
            )

    on_mesh(rank)


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
def test_a_transformers_model_trains_and_generates():
    import transformers

    sizes = {"vocab_size": 21, "n_embd": 8, "n_layer": 2, "n_head": 2, "n_positions": 9}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, pad_token_id=0)
    model, tokens = transformers.GPT2LMHeadModel(config), torch.randint(1, 21, (3, 5))

    def use(model, batch):
        model.gradient_checkpointing_enable()
        torch.manual_seed(1)
        output = model(batch, labels=batch, output_hidden_states=True)
        output.loss.backward()
        text = model.eval().generate(tokens, max_new_tokens=2)
        return output.loss, output.hidden_states, gradients(model), text

    expected = use(copy.deepcopy(model), tokens)

    def rank(mesh):
        own = copy.deepcopy(model)
        for module in (*own.transformer.h, own.transformer.wpe, own):
            fully_shard(module, mesh=mesh)
        assert_same(use(own, place(tokens, mesh, S0)), expected)

    on_mesh(rank)


class Residual(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return x + self.inner(x)


def compiled_step(whole):
    mesh, model, x = dtensor.init_device_mesh("cpu", (2,)), stack(), torch.randn(4, 4)
    model = nn.Sequential(*map(Residual, model))
    own, graphs = shard(copy.deepcopy(model), mesh), []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    if whole:
        run = torch.compile(lambda x: own(x), backend=backend)
    else:
        run = own
        for block in own:
            block.compile(backend=backend)
    for _ in range(2):
        model(x).square().mean().backward()
        run(x.chunk(2)[mesh.get_local_rank()]).square().mean().backward()
    assert_same(gradients(own), gradients(model))
    return len(graphs)


@pytest.mark.parametrize("whole", [pytest.param(False, marks=pytest.mark.exhaustive), True])
def test_compiled_blocks(on_ranks, whole):
    assert all(on_ranks(compiled_step, whole))
