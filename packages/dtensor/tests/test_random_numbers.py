"""Random operators give the plain tensor's values, and leave the generator where it would."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from oracle import (
    S0,
    S1,
    P,
    R,
    arrangements,
    assert_same,
    check,
    collectives,
    device_type,
    here,
    noting,
    on_every_device,
    on_mesh,
    place,
    sample,
    seeded_product,
)
from torch import Generator, nn
from torch.utils._python_dispatch import TorchDispatchMode

import dtensor
import funcol
from dtensor import DeviceMesh, DTensor, Shard, distribute_tensor, init_device_mesh
from dtensor._rng import fused
from proxy_trace import make_fx

aten = torch.ops.aten

FILLS = {
    "uniform_": lambda x, **g: x.uniform_(-1, 3, **g),
    "normal_": lambda x, **g: x.normal_(1, 2, **g),
    "bernoulli_": lambda x, **g: x.bernoulli_(0.3, **g),
    "exponential_": lambda x, **g: x.exponential_(2, **g),
    "cauchy_": lambda x, **g: x.cauchy_(**g),
    "log_normal_": lambda x, **g: x.log_normal_(**g),
    "geometric_": lambda x, **g: x.geometric_(0.2, **g),
    "random_": lambda x, **g: x.random_(**g),
    "random_to": lambda x, **g: x.random_(9, **g),
    "random_from": lambda x, **g: x.random_(-4, 9, **g),
}
UNREAD = FILLS | {
    "rand_like": torch.rand_like,
    "randn_like": torch.randn_like,
    "randn_like_half": lambda x, **g: torch.randn_like(x, dtype=torch.bfloat16, **g),
    "randn_like_row_major": lambda x, **g: torch.randn_like(
        x, memory_format=torch.contiguous_format, **g
    ),
    "randint_like": lambda x, **g: torch.randint_like(x, 7, **g),
    "randint_like_low": lambda x, **g: torch.randint_like(x, -3, 7, dtype=torch.int8, **g),
    "bernoulli_p": lambda x, **g: torch.bernoulli(x, 0.4, **g),
    "bernoulli_plain_p": lambda x, **g: x.bernoulli_(torch.linspace(0, 1, x.size(-1)), **g),
    "uniform": aten.uniform,
    "normal_functional": aten.normal_functional,
    "exponential": aten.exponential,
    "rand_out": lambda x, **g: torch.rand(x.shape, out=x, **g),
    "randn_out": lambda x, **g: torch.randn(x.shape, out=x, **g),
    "randint_out": lambda x, **g: torch.randint(5, x.shape, out=x, **g),
    "normal_out": lambda x, **g: torch.normal(1.0, 2.0, x.shape, out=x, **g),
}
ELEMENTWISE = {
    "bernoulli": torch.bernoulli,
    "bernoulli_tensor": lambda x, **g: torch.empty_like(x, dtype=torch.bool).bernoulli_(x, **g),
    "bernoulli_functional": lambda x, **g: aten.bernoulli.Tensor(x, x, **g),
    "bernoulli_out": lambda x, **g: torch.bernoulli(x, out=torch.empty_like(x), **g),
    "normal_mean": lambda x, **g: torch.normal(x, 2.0, **g),
    "normal_std": lambda x, **g: torch.normal(0.7, x, **g),
    "normal_both": lambda x, **g: torch.normal(x, x.double(), **g),
    "normal_broadcast": lambda x, **g: torch.normal(torch.ones(2, 1, 1, device=x.device), x, **g),
    "normal_both_out": lambda x, **g: torch.normal(x, x, out=torch.empty_like(x), **g),
    "dropout": lambda x, **g: F.dropout(x, 0.3),
    "dropout_": lambda x, **g: F.dropout(x, 0.3, inplace=True),
    "alpha_dropout": lambda x, **g: F.alpha_dropout(x, 0.3, training=True),
    "channel_dropout": lambda x, **g: F.dropout1d(x, 0.5),
    "native_dropout": lambda x, **g: torch.native_dropout(x, 0.3, True),
    "native_dropout_all": lambda x, **g: torch.native_dropout(x, 1.0, None),
    "native_dropout_off": lambda x, **g: torch.native_dropout(x, 0.3, False),
    "rrelu_off": lambda x, **g: F.rrelu(x - 0.5),
}
SEQUENTIAL = {
    "poisson": lambda x, **g: torch.poisson(x * 30, **g),
    "gamma": torch._standard_gamma,
    "dirichlet": torch._sample_dirichlet,
    "binomial": lambda x, **g: torch.binomial(torch.full_like(x, 9), x, **g),
    "rrelu": lambda x, **g: torch.rrelu((x - 0.5).contiguous(), training=True, **g),
    "rrelu_": lambda x, **g: torch.rrelu_((x - 0.5).contiguous(), training=True, **g),
}
SAMPLES = {
    "one": lambda x, **g: torch.multinomial(x, 1, **g),
    "distinct": lambda x, **g: torch.multinomial(x, 3, **g),
    "replaced": lambda x, **g: torch.multinomial(x, 9, True, **g),
}

EVERY_DRAW = UNREAD | ELEMENTWISE | SEQUENTIAL | SAMPLES


def default_generator():
    if device_type() == "cpu":
        return torch.default_generator
    index = torch.cuda.current_device()  # This fills the list.
    return torch.cuda.default_generators[index]


def compare(mesh, fn, x, where, *, strict=True, own_generator=False, view=lambda x: x):
    """`fn` on ranks that were seeded differently does what it does on the first one alone."""

    def run(tensor, seed, context):
        torch.manual_seed(seed)
        generator = Generator(device_type()).manual_seed(seed + 50) if own_generator else None
        tensor = view(tensor)
        with context:
            result = fn(tensor, **({"generator": generator} if own_generator else {}))
        return result, (generator or default_generator()).get_state()

    with noting(f"With {x.dtype}{list(x.shape)} as {where} on {mesh}."):
        plain, placed = here(x).clone(), place(x, mesh, where)
        expected, state = run(plain, 7, contextlib.nullcontext())
        context = dtensor.strict() if strict else contextlib.nullcontext()
        # A call that draws nothing need not bring the ranks' generators together.
        is_idle = torch.equal(state, Generator(device_type()).manual_seed(7).get_state())
        actual, actual_state = run(placed, 7 if is_idle else 7 + funcol.get_rank(), context)
        assert torch.equal(actual_state, state)
        assert_same(actual, expected, exact=True)
        assert_same(placed, plain, exact=True)
    return actual


def probabilities(*shape, dtype=torch.float32):
    return here(torch.randint(1, 16, shape) / 16).to(dtype)


def test_the_halves_of_a_normal_fill_differ():
    def rank(mesh):
        x = distribute_tensor(torch.empty(4, 6), mesh, [S0])
        torch.manual_seed(1)
        return x.normal_().full_tensor()

    torch.manual_seed(1)
    expected = torch.empty(4, 6).normal_()
    assert not torch.equal(expected[:2], expected[2:])
    assert all(torch.equal(whole, expected) for whole in on_mesh(rank))


@on_every_device
@pytest.mark.parametrize("name", EVERY_DRAW)
def test_values_and_generator(name):
    torch.manual_seed(list(EVERY_DRAW).index(name))
    x, reductions = probabilities(4, 6), ("sum", "max") if name in UNREAD else ()
    fn, strict = EVERY_DRAW[name], name in UNREAD or name in ELEMENTWISE
    own = "dropout" not in name and name != "rrelu_off"

    def rank(mesh):
        (a,), (b,), (c,) = cases
        result = compare(mesh, fn, x, a, strict=strict)
        compare(mesh, fn, x.double(), b, strict=strict, own_generator=own)
        compare(mesh, fn, x, c, strict=strict, view=torch.t)
        if name in (*SEQUENTIAL, *FILLS, "dropout", "bernoulli", "normal_std"):
            assert result.placements == place(x, mesh, a).placements

    for mesh_shape in [(3,), (2, 2)]:
        cases = seeded_product([arrangements(x.shape, mesh_shape, reductions)], 3)
        on_mesh(rank, mesh_shape)


@pytest.fixture
def _as_on_an_accelerator(monkeypatch):
    """The way through whole stand-ins is right for the CPU's kernels too."""
    monkeypatch.setattr(fused, "applies_to", lambda local: True)


FUSED = {
    "dropout": lambda x: torch.native_dropout(x, 0.25, True),
    "bernoulli": torch.bernoulli,
    "same order": lambda x: torch.empty_like(x, dtype=torch.int8).bernoulli_(x),
    "broadcast": lambda x: torch.empty_like(x, dtype=torch.float64).bernoulli_(x[:1]),
    "multinomial": lambda x: torch.multinomial(x, 5, True),
}


@on_every_device
@pytest.mark.usefixtures("_as_on_an_accelerator")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", FUSED)
def test_kernels_that_draw_by_the_strides_and_alignment_of_their_operand(name, dtype):
    x = probabilities(9, 8, dtype=dtype)
    views = [
        *(torch.t, lambda x: x[1:], lambda x: x[:, 1:], lambda x: x[:, ::3].t()),
        *(lambda x, at=at: x.view(-1)[at : at + 48].view(6, 8) for at in (1, 2, 4)),
        *(lambda x: x[:, :1].expand(9, 4), lambda x: x[0].unfold(0, 4, 1)),
    ]

    def rank(mesh):
        for where in (S0, Shard(1, period=4)):
            compare(mesh, FUSED[name], x, where, strict=name not in ("broadcast", "multinomial"))
            for index, view in enumerate(views):
                with noting(f"With view {index}."):
                    compare(mesh, FUSED[name], x, where, strict=False, view=view)
        compare(mesh, FUSED[name], x[:1], S0, strict=False)

    on_mesh(rank)


@on_every_device
@pytest.mark.usefixtures("_as_on_an_accelerator")
@pytest.mark.parametrize("context", [contextlib.nullcontext, dtensor.counter_based_rng])
def test_those_kernels_in_a_graph_and_in_both_modes(context):
    x = probabilities(4, 6)

    def rank(mesh):
        def program(local):
            placed = DTensor.from_local(local, mesh, [S0]).t()
            drawn = [FUSED["dropout"](placed)[0], torch.bernoulli(placed)]
            return [each.full_tensor() for each in drawn]

        own, results = x.chunk(mesh.size())[mesh.get_rank()], []
        with context():
            for fn in (make_fx(program)(torch.zeros_like(own)), program):
                torch.manual_seed(5)
                results.append([each.tolist() for each in fn(own)])
        return results

    ((expected, _),) = on_mesh(rank, (1,))
    assert on_mesh(rank) == [[expected] * 2] * 2


@on_every_device
def test_partial_operands():
    x = probabilities(4, 6)

    def rank(mesh):
        for name in ("bernoulli", "normal_std", "normal_both_out"):
            compare(mesh, ELEMENTWISE[name], x, P, strict=False)
        for fn in (*SEQUENTIAL.values(), *SAMPLES.values()):
            compare(mesh, fn, x, P, strict=False)
        assert compare(mesh, lambda x: F.dropout(x, 0.5), x, P).placements == (P,)
        assert compare(mesh, lambda x: torch.normal(x, 2.0), x, P, strict=False).placements == (R,)

    on_mesh(rank)


@on_every_device
def test_rows_are_sampled_where_they_lie():
    x = probabilities(4, 6)

    def rank(mesh):
        for fn in SAMPLES.values():
            for where in (S0, Shard(0, period=2)):
                assert compare(mesh, fn, x, where).placements == (where,)

    on_mesh(rank, (3,))


@on_every_device
def test_dtypes_views_and_tiny_tensors():
    halves = probabilities(9, 7, dtype=torch.bfloat16)

    def rank(mesh):
        for dtype in (torch.float16, torch.bfloat16, torch.complex64):
            for name in ("uniform_", "normal_", "randn_like"):
                compare(mesh, UNREAD[name], torch.zeros(5, 7, dtype=dtype), S1)
        for name in ("native_dropout", "dropout", "normal_std", "bernoulli"):
            compare(mesh, ELEMENTWISE[name], halves, S1)
        for dtype in (torch.bool, torch.uint8, torch.int64):
            for name in ("bernoulli_", "random_"):
                compare(mesh, FILLS[name], torch.zeros(5, 7, dtype=dtype), S0)
        for view in (lambda x: x[1:4], lambda x: x[:, ::2], lambda x: x[:, 3], torch.diagonal):
            for where in (S0, S1, P):
                compare(mesh, FILLS["normal_"], torch.zeros(20, 18), where, strict=False, view=view)
        for shape, where in [((), R), ((), P), ((0, 3), S1), ((1, 20), S0)]:
            for fn in (FILLS["normal_"], torch.bernoulli, ELEMENTWISE["native_dropout"]):
                compare(mesh, fn, torch.zeros(shape), where, strict=where != P)

    on_mesh(rank)


@on_every_device
@pytest.mark.parametrize("name", FILLS)
def test_large_tensors(name):
    def rank(mesh):
        compare(mesh, FILLS[name], torch.zeros(263, 251), Shard(0, period=1))
        compare(mesh, FILLS[name], torch.zeros(264, 251), Shard(0, period=8), view=torch.t)
        if name == "normal_":
            compare(mesh, FILLS[name], torch.zeros(2, 2**16 + 3), S1)
            compare(mesh, FILLS[name], torch.zeros(2**16 + 3, dtype=torch.complex64), S0)
            compare(mesh, FILLS[name], torch.zeros(300, 500), S0, view=lambda x: x[:, 1::2])

    on_mesh(rank)


@on_every_device
@pytest.mark.parametrize("name", ["normal_", "dropout", "bernoulli"])
def test_more_elements_than_a_gpu_has_threads(name):
    x = probabilities(1204, 1002)
    on_mesh(lambda mesh: compare(mesh, EVERY_DRAW[name], x, S1))


class LargestAllocation(TorchDispatchMode):
    size = total = 0

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        result = func(*args, **(kwargs or {}))
        if type(result) is torch.Tensor and not result.is_meta:
            self.size = max(self.size, result.untyped_storage().nbytes())
            self.total += result.numel()
        return result


@pytest.mark.parametrize("context", [contextlib.nullcontext, dtensor.counter_based_rng])
def test_initialising_needs_no_more_than_the_shard(context):
    def rank(mesh):
        with context(), LargestAllocation() as largest:
            x = dtensor.randn(1024, 768, device_mesh=mesh, placements=[S1])
            nn.init.kaiming_uniform_(x)
            nn.init.xavier_normal_(x.t())
            x.exponential_()
        return largest.size

    assert on_mesh(rank, (3,)) == [1024 * 256 * 4] * 3


def test_counter_based_work_shrinks_with_the_shard():
    def rank(mesh):
        with dtensor.counter_based_rng(), LargestAllocation() as seen:
            dtensor.rand(200, 120, device_mesh=mesh, placements=[S1])
        return seen.total

    assert max(on_mesh(rank, (4,))) < 0.3 * on_mesh(rank, (1,))[0]


@on_every_device
def test_init_functions(device):
    init = nn.init
    functions = [
        *(init.uniform_, init.normal_, init.xavier_uniform_, init.xavier_normal_),
        *(init.kaiming_uniform_, init.kaiming_normal_, init.orthogonal_, init.eye_, init.ones_),
        lambda x: init.trunc_normal_(x, a=-1, b=1),
        lambda x: init.trunc_normal_(x, a=0.5, b=1),
    ]
    if device == "cpu":  # It picks rows with the CPU's generator, which only such a mesh shares.
        functions.append(lambda x: init.sparse_(x, 0.4))

    def rank(mesh):
        for fn in functions:
            for where in (S0, S1):
                compare(mesh, fn, torch.zeros(5, 6), where, strict=False)

    on_mesh(rank)


@on_every_device
@pytest.mark.parametrize("where", [[S0, S1], [R, S0], [S1, S1]])
def test_dropout_forward_and_backward_in_strict_mode(where):
    def program(x):
        torch.manual_seed(3)
        return F.dropout(x, 0.3), torch.native_dropout(x, 0.5, True)[0], x * torch.randn_like(x)

    found = check(program, sample(5, 6), mesh_shape=(2, 2), placements=[where], strict=True)
    assert found == [tuple(where)] * 3


@on_every_device
def test_gradients_of_other_random_operators():
    def program(x):
        torch.manual_seed(3)
        return F.rrelu(x - 0.5, training=True), F.rrelu(x - 0.5), torch._standard_gamma(x)

    check(program, probabilities(5, 6, dtype=torch.float64), placements=[S1])


@on_every_device
def test_attention():
    def attend(q, p):
        torch.manual_seed(3)
        return F.scaled_dot_product_attention(q, q, q, dropout_p=p)

    check(lambda q: attend(q, 0.4), sample(2, 2, 3, 4) / 8, placements=[S0])

    def rank(mesh):
        q = place(torch.ones(2, 2, 3, 4), mesh, S1)
        torch.manual_seed(funcol.get_rank())
        assert F.scaled_dot_product_attention(q, q, q).placements == (S1,)
        return torch.initial_seed()

    assert on_mesh(rank) == [0, 1]


@torch.library.custom_op(
    "random_test::jitter", mutates_args=(), tags=torch.Tag.nondeterministic_seeded
)
def jitter(x: torch.Tensor) -> torch.Tensor:
    return x + torch.rand_like(x)


jitter.register_fake(torch.empty_like)
dtensor.rule(jitter, "... -> ...")


@on_every_device
def test_a_fused_kernel_gives_shards_different_numbers_and_replicas_the_same():
    def rank(mesh):
        x, found = place(torch.zeros(4, 6), mesh, [R, S0]), []
        for repeat in range(4):  # Later calls find cached steps.
            torch.manual_seed(10 * repeat + funcol.get_rank())
            found.append(jitter(x).to_local())
        return torch.stack(found), default_generator().get_state()

    (a, b, c, d), states = zip(*on_mesh(rank, (2, 2)), strict=True)
    assert torch.equal(a, c)
    assert torch.equal(b, d)
    assert not (a == b).any()
    assert all(torch.equal(state, states[0]) for state in states)


@on_every_device
@pytest.mark.parametrize("context", [contextlib.nullcontext, dtensor.counter_based_rng])
def test_every_rank_raises_what_one_device_raises(context):
    def rank(mesh):
        bad = place(torch.tensor([[0.5, 0.5], [0.5, -1]]), mesh, S0)
        for message, fn in [
            ("0 <= p <= 1", lambda: torch.bernoulli(bad)),
            ("std >= 0", lambda: torch.normal(0.0, bad)),
            ("std >= 0", lambda: bad.normal_(0, -1)),
            ("element < 0", lambda: torch.multinomial(bad, 1)),
            ("without replacement", lambda: torch.multinomial(bad.abs(), 3)),
            ("not implemented", lambda: bad.long().uniform_()),
            ("single memory location", lambda: bad[:, :1].expand(2, 3).uniform_()),
        ]:
            with context(), pytest.raises(RuntimeError, match=message):
                fn()

    on_mesh(rank)


def test_sub_meshes_follow_their_own_first_rank():
    def rank(mesh):
        torch.manual_seed(funcol.get_rank())
        return dtensor.rand(5, device_mesh=mesh["tp"], placements=[S0]).full_tensor()

    for whole, seed in zip(on_mesh(rank, (2, 2), ("dp", "tp")), (0, 0, 2, 2), strict=True):
        assert torch.equal(whole, torch.rand(5, generator=torch.manual_seed(seed)))


@on_every_device
def test_a_rank_outside_the_mesh_keeps_in_step():
    x = probabilities(4, 6)

    def program(x):
        torch.manual_seed(2)
        results = [fn(x) for fn in (torch.randn_like, torch.bernoulli, *SAMPLES.values())]
        return [*results, F.dropout(x), torch.normal(x, x)], default_generator().get_state()

    def rank():
        results, state = program(place(x, DeviceMesh(device_type(), [2, 0]), S0))
        expected, expected_state = program(x)
        assert_same(results, expected, exact=True)
        assert torch.equal(state, expected_state)

    funcol.simulate(rank, 3)


def test_tensors_without_values_exchange_nothing():
    def rank(mesh):
        torch.manual_seed(funcol.get_rank())
        before = torch.get_rng_state()
        if funcol.get_rank() == 1:
            with torch.device("meta"):
                x = dtensor.randn(2**20, 2**20, device_mesh=mesh, placements=[S0])
            assert F.dropout(x).to_local().is_meta
            with torch._subclasses.FakeTensorMode():
                x = DTensor.from_local(torch.empty(2, 3), mesh, [S0])
                assert torch.bernoulli(x.uniform_()).to_local().shape == (2, 3)
                with dtensor.counter_based_rng():
                    assert x.normal_().to_local().shape == (2, 3)
        assert torch.equal(torch.get_rng_state(), before)

    on_mesh(rank)


@pytest.mark.parametrize("context", [contextlib.nullcontext, dtensor.counter_based_rng])
def test_a_trace_draws_again(context):
    def rank(mesh):
        def program(local):
            return F.dropout(DTensor.from_local(local, mesh, [S0])).to_local()

        with context():
            graph, results = make_fx(program)(torch.ones(4, 6)), []
            for fn in (graph, program):
                torch.manual_seed(5)
                results.append([fn(torch.ones(4, 6)).tolist() for _ in range(2)])
        assert results[0] == results[1]
        assert results[0][0] != results[0][1]

    on_mesh(rank)


def job():
    torch.manual_seed(0)
    mesh, x = init_device_mesh("cpu", (2,)), probabilities(5, 6)
    model = nn.Sequential(nn.Linear(6, 4), nn.Dropout())
    for backend in ("native", "legacy"):
        with funcol.use_backend(backend):
            for fn in (FILLS["normal_"], torch.bernoulli, F.dropout):
                for where in (R, S0):
                    compare(mesh, fn, x, where)
                placed = place(x, mesh, S0)
                assert collectives(lambda fn=fn, placed=placed: fn(placed))[1] == {}
            compare(mesh, SEQUENTIAL["poisson"], x, R, own_generator=True)
    torch.manual_seed(funcol.get_rank())
    return dtensor.distribute_module(copy.deepcopy(model), mesh)(x).to_local().detach(), model, x


def test_real_processes_with_different_seeds():
    (first, model, x), (second, _, _) = funcol.spawn(job, 2, timeout=120)
    torch.manual_seed(0)
    assert torch.equal(first, model(x))
    assert torch.equal(second, first)
