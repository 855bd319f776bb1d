"""Gathers that begin before a unit's call, and reductions that end after its backward pass."""

import copy
import pickle
import weakref

import pytest
import torch
from oracle import assert_same, collectives, on_mesh
from own_batches import MESHES, Block, Model, batch_of, gradients, loss, shard, train_alike
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import dtensor
import funcol
from dtensor import ShardingError
from dtensor._moves.batch import Batch, Transfer, dealt
from dtensor.debug import explain, pretended_mesh
from dtensor.parallel import fully_shard


class Routed(nn.ModuleList):
    """Its blocks differ in size, by which `events` tells them apart."""

    route = (0, 1, 2)

    def __init__(self, count=3):
        super().__init__(nn.Sequential(*layers(2 * index + 2)) for index in range(count))

    def forward(self, x):
        for step in self.route:
            x = step(self, x) if callable(step) else x + self[step](x)
        return x


def layers(hidden):
    return nn.Linear(4, hidden), nn.Tanh(), nn.Linear(hidden, 4)


def routed(mesh, model=None):
    model = Routed() if model is None else copy.deepcopy(model)
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return model


@pytest.fixture
def events(monkeypatch):
    """On the first rank: when each block's collectives begin, and when they are waited for."""
    log = []

    class Noting:
        def __init__(self, name, transfer):
            self.name, self.transfer = name, transfer

        def wait_in_order(self):
            log.append(f"got {self.name}")
            self.transfer.wait()

    def noted(kind, begin):
        def wrapper(batch, flat):
            transfer = begin(batch, flat)
            if funcol.get_rank():
                return transfer
            log.append(name := f"{kind}{batch.deals[0].shape[0] // 2 - 1}")
            return Transfer(transfer.result, Noting(name, transfer))

        return wrapper

    monkeypatch.setattr(Batch, "all_gather", noted("G", Batch.all_gather))
    monkeypatch.setattr(Batch, "reduce_scatter", noted("R", Batch.reduce_scatter))
    return log


def told(events):
    if funcol.get_rank():
        return None
    text, events[:] = ", ".join(events), []
    return text


def test_communication_runs_beside_the_neighbours_computation(events):
    def rank(mesh):
        model = routed(mesh)
        model[1][1].register_full_backward_hook(
            lambda *_: None if funcol.get_rank() else events.append(".")
        )
        output = model(torch.ones(4))
        forward = told(events)
        output.sum().backward()
        return forward, told(events)

    assert on_mesh(rank)[0] == (
        "G0, G1, got G0, G2, got G1, got G2",
        "G2, G1, got G2, R2, G0, got G1, ., got R2, R1, got G0, got R1, R0, got R0",
    )


def test_the_order_is_learnt_from_the_last_call(events):
    def rank(mesh):
        model = routed(mesh)
        model.route = (2, 0, 2)
        for _ in range(2):
            told(events)
            model(torch.ones(4))
        return told(events)

    assert on_mesh(rank)[0] == "G2, G0, got G2, G2, got G0, got G2"


def test_a_program_may_choose_what_is_prefetched(events):
    def rank(mesh):
        model = routed(mesh)
        model[0].set_modules_to_forward_prefetch([model[1], model[2]])
        model[2].set_modules_to_backward_prefetch([model[0]])
        model[1].set_modules_to_backward_prefetch([model[1]])
        with pytest.raises(ShardingError, match="A Tanh cannot be prefetched"):
            model.set_modules_to_forward_prefetch([model[0][1]])
        output = model(torch.ones(4))
        forward = told(events)
        output.sum().backward()
        return forward, told(events)

    assert on_mesh(rank)[0] == (
        "G0, G1, G2, got G0, got G1, got G2",
        "G2, G0, got G2, R2, G1, got G1, got R2, R1, got G0, got R1, R0, got R0",
    )


def test_unshard_may_return_before_the_gather_ends(events):
    plain, x = Routed(), torch.randn(4)

    def rank(mesh):
        model = routed(mesh, plain)
        shown, used = model[1].unshard(async_op=True), model[0].unshard(async_op=True)
        begun = told(events)
        assert isinstance(model[1][0].weight, dtensor.DTensor)
        shown.wait()
        assert type(model[1][0].weight) is nn.Parameter
        assert_same(model[1][0].weight, plain[1][0].weight)
        assert_same(model(x), plain(x))
        used.wait()
        assert isinstance(model[0][0].weight, dtensor.DTensor)
        ended = told(events)
        outdated = model[2].unshard(async_op=True)
        model[2][0].weight.data.zero_()
        outdated.wait()
        assert not model[2][0].weight.any()
        return begun, ended

    assert on_mesh(rank)[0] == ("G1, G0", "got G1, got G0, G2, got G2")


ROUTES = [(0, 1, 2), (2, 1, 0), (0, 2), (1, 1, 0, 1), (), (0, 1, 2), (2,)]


def steps_on_changing_routes(model, indices):
    """One step in the middle fails in each pass, and one block's result is not used."""

    def fail(model, x):
        raise KeyError

    def fail_later(model, x):
        x.register_hook(lambda grad: fail(model, x))
        return x

    def aside(model, x):
        model[1](x)
        return x

    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    failing = [(0, fail), (0, 1, fail_later, 2)]
    for step, model.route in enumerate([*ROUTES[:3], *failing, (0, aside, 2), *ROUTES[3:]]):
        batches = [torch.full((4,), (1 + step + index) / 9).double() for index in indices]
        try:
            sum(
                model(x.requires_grad_()).square().mean() / len(indices) for x in batches
            ).backward()
        except KeyError:
            optimizer.zero_grad()
        optimizer.step()
        optimizer.zero_grad()
    return list(model.parameters())


def train_on_changing_routes(mesh=None):
    mesh = mesh or dtensor.init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    plain = Routed().double()
    found = steps_on_changing_routes(routed(mesh, plain), [mesh.get_rank()])
    assert_same(found, steps_on_changing_routes(plain, range(mesh.size())))


@pytest.mark.parametrize("shape", [(3,), (2, 2)])
def test_wrong_guesses_and_failed_steps_change_no_result(shape):
    on_mesh(train_on_changing_routes, shape)


def test_the_same_with_collectives_in_flight(on_ranks):
    on_ranks(train_on_changing_routes)


def part_of(parameter):
    return parameter.to_local() if isinstance(parameter, dtensor.DTensor) else parameter


WRITES = {
    "counted": lambda layer: layer.weight.mul_(0.5),
    "data": lambda layer: layer.weight.data.mul_(0.5),
    "local": lambda layer: part_of(layer.weight).mul_(0.5),
    "local data": lambda layer: part_of(layer.weight).data.mul_(0.5),
    "replaced": lambda layer: setattr(layer, "weight", nn.Parameter(torch.ones(4, 4))),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_write_after_the_gather_has_begun_is_not_missed(write):
    def writing(model, x):
        WRITES[write](model[1][0])
        return x

    plain, x = Routed().requires_grad_(False), torch.randn(4)
    plain.route = (0, writing, 1, 2)
    expected = copy.deepcopy(plain)(x)
    on_mesh(lambda mesh: assert_same(routed(mesh, plain)(x), expected))


@pytest.mark.parametrize("is_asked_for", [False, True])
def test_nor_is_one_that_another_unit_makes_to_a_tied_parameter(is_asked_for):
    plain, x = Routed(), torch.randn(4)
    plain[1][2].bias = plain[0][2].bias
    plain[0].register_forward_pre_hook(lambda block, _: [block[2].bias.data[0].add_(1), None][1])
    expected = copy.deepcopy(plain)(x)

    def rank(mesh):
        model = routed(mesh, plain)
        if is_asked_for:
            model.set_modules_to_forward_prefetch(list(model))
        assert_same(model(x), expected)

    on_mesh(rank)


def take_other_paths(routes):
    mesh = dtensor.init_device_mesh("cpu", (2,))
    model = Routed(0).extend(Block() for _ in range(3))
    own = routed(mesh, model)
    own.route = model.route = routes[mesh.get_rank()]
    with pytest.raises(funcol.CollectiveMismatchError):  # noqa: PT012
        output = own(torch.ones(4))
        assert_same(output, model(torch.ones(4)))
        output.sum().backward()


PATHS = [((0, 1, 2), (0, 2)), ((0, 1), (0, 2)), ((0, 1, 2), (0, 2, 1)), ((0,), (1,))]


@pytest.mark.parametrize("routes", PATHS)
def test_ranks_on_different_paths_raise(routes):
    funcol.simulate(take_other_paths, 2, args=[routes])


def differ_behind_a_reduction():
    """Only the second rank begins another gather before it waits for the reduction that failed."""
    mesh = dtensor.init_device_mesh("cpu", (2,))
    batch = Batch([dealt((2, 4), dtensor.Shard(0), 2, mesh.get_rank())], mesh, torch.float32)
    with pytest.raises(funcol.CollectiveMismatchError):  # noqa: PT012
        if mesh.get_rank():
            batch.reduce_scatter(torch.ones(8))
        batch.all_gather(torch.ones(4)).wait()
    torch.distributed.barrier()
    if funcol.native_funcol_enabled() and not mesh.get_rank():  # The ranks stay up.
        batch.all_gather(torch.ones(4)).wait()
    assert funcol.all_reduce(torch.ones(()), "sum", mesh.ranks) == 2


@pytest.mark.parametrize("backend", ["native", "legacy"])
def test_a_rank_does_not_wait_for_peers_that_have_raised(on_ranks, backend):
    on_ranks(differ_behind_a_reduction, backend=backend)


def test_units_inside_units_are_gathered_once_a_pass():
    model = Model(*(nn.Sequential(nn.Linear(4, 4), Block()) for _ in range(3)))

    def prepare(model, mesh):
        for outer in model.blocks:
            fully_shard(outer[1], mesh=mesh)
        return shard(model, mesh)

    def rank(mesh):
        own = prepare(copy.deepcopy(model), mesh)
        return collectives(lambda: own(batch_of(0)).sum().backward())[1]

    counts = {"all_gather_into_tensor": 1 + 2 * 6, "reduce_scatter_tensor": 7}
    assert on_mesh(rank, *MESHES["2"]) == [counts] * 2
    train_alike(model, loss, prepare=prepare)


def test_what_one_rank_does_alone_leaves_the_guesses_alike():
    plain, x = Routed(), torch.randn(4)

    def rank(mesh):
        model, reference = routed(mesh, plain), copy.deepcopy(plain)
        handle = model[1].unshard(async_op=True)
        copy.deepcopy(model[0])
        handle.wait()
        pickle.loads(pickle.dumps(model))
        if mesh.get_rank() == 0:
            model.route = (2, 1)
            assert explain(model, x.to("meta")).is_predicted
            del model.route
            collectives(lambda: model(x).sum().backward())
        else:
            model(x).sum().backward()
        reference(x).sum().backward()
        assert_same(gradients(model), gradients(reference))

    on_mesh(rank)


def test_a_rank_holds_at_most_two_gathered_units(monkeypatch):
    held, counts = [], []

    def count(*_):
        if funcol.get_rank() == 0:
            counts.append(len({unit for unit, storage in held if storage() is not None}))

    def following(make):
        def wrapper(batch, *args, **kwargs):
            made = make(batch, *args, **kwargs)
            if funcol.get_rank() == 0:
                tensors = [made.result] if isinstance(made, Transfer) else made
                unit = batch.deals[0].shape
                held.extend((unit, weakref.ref(each.untyped_storage())) for each in tensors)
                count()
            return made

        return wrapper

    for name in ("all_gather", "wholes"):
        monkeypatch.setattr(Batch, name, following(getattr(Batch, name)))

    def rank(mesh):
        model = routed(mesh, Routed(5))
        for model.route in (range(5), range(5), (0, 3, 1, 4), (4, 2)):
            model(torch.ones(4)).sum().backward()
        count()

    on_mesh(rank)
    assert (max(counts), counts[-1]) == (2, 0)


def test_large_units_share_their_memory_but_not_with_what_the_program_keeps():
    plain = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(8))).double()
    x = torch.randn(2, 256).double()
    plain(x).square().mean().backward()

    def rank(mesh):
        model, kept = routed(mesh, plain), []
        model[2].register_forward_hook(lambda layer, *_: kept.append(layer.weight.detach()[1:]))
        for _ in range(2):
            model.zero_grad()
            model(x[mesh.get_rank()]).square().mean().backward()
        assert_same(kept, [plain[2].weight[1:]] * 2)
        assert_same(gradients(model), gradients(plain))

    on_mesh(rank)


class Counting(TorchDispatchMode):
    only_counts = True
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func.namespace != "prim"
        return func(*args, **kwargs or {})


@pytest.mark.parametrize(("width", "dim"), [(128, 0), (128, 1), (1021, 0)])
def test_a_unit_takes_as_many_operators_on_64_ranks_as_on_8(width, dim):
    def operators(ranks):
        with pretended_mesh("cpu", (ranks,)) as mesh:
            unit = nn.Sequential(*(nn.Linear(width, width, device="meta") for _ in range(4)))
            choose = lambda parameter: dtensor.Shard(min(dim, parameter.ndim - 1))  # noqa: E731
            fully_shard(unit, mesh=mesh, shard_placement_fn=choose)

            def step(x):
                with Counting() as mode:
                    unit(x).sum().backward()
                return mode.count

            return explain(step, torch.ones(width)).output

    assert operators(8) == operators(64)
