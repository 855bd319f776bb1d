"""A feature that looks for a function of PyTorch's is refused on a release that has changed it."""

import contextlib
import io
import re
import subprocess
import sys
import types
import warnings

import pytest
import torch
import torch._dynamo
from torch import nn
from torch.distributed.checkpoint import FileSystemWriter
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import funcol
import proxy_trace
from dtensor import DeviceMesh, Partial, Shard, distribute_tensor, init_device_mesh
from dtensor._torch import frames
from dtensor.parallel import ColwiseParallel, parallelize_module
from subclass_core._internals import Caller

WHOLE = torch.arange(24.0).view(4, 6)


def sharded(placement=Shard(0)):  # noqa: B008
    return distribute_tensor(WHOLE, init_device_mesh("cpu", (2,)), [placement])


def layer():
    plain = nn.Linear(6, 4, bias=False)
    plain.weight.data = WHOLE.clone()
    style = ColwiseParallel(use_local_output=False)
    return parallelize_module(plain, init_device_mesh("cpu", (2,)), style)


def compiled(fn):
    return torch.compile(fn, backend="aot_eager", fullgraph=True)


def view_as_output():
    run = compiled(lambda t: t[:, 2:4])
    for _ in range(2):
        assert_close(run(sharded()).full_tensor(), WHOLE[:, 2:4])


def view_as_input():
    view = sharded()[:, 2:4]
    assert_close(compiled(lambda t: t * 2)(view).full_tensor(), WHOLE[:, 2:4] * 2)
    # With an offset and no base, its fake copy is made by `set_`.
    assert_close(compiled(lambda t: t * 3)(view.detach()).full_tensor(), WHOLE[:, 2:4] * 3)


def unused_output():
    x = sharded().requires_grad_()
    compiled(lambda t: (t * 2, t * 3))(x)[0].sum().backward()
    assert_close(x.grad.full_tensor(), torch.full((4, 6), 2.0))


def local_program():
    x = torch.ones(2, 6)
    output = torch.export.export(layer(), (x,)).run_decompositions().module()(x)
    assert_close(output, (x @ WHOLE.T).chunk(2, 1)[funcol.get_rank()])


def default_stager():
    with contextlib.closing(DefaultStager(StagingOptions(False, False, False, False))) as stager:
        staged = stager.stage({"x": sharded(Partial())})["x"]
    assert_close(staged._reduced[1], WHOLE)


def blocking_stager():
    scalar = distribute_tensor(torch.tensor(3.0), DeviceMesh("cpu", [1]))
    staged = FileSystemWriter("unwritten").stage({"x": scalar})["x"]
    assert hasattr(staged, "__create_write_items__") if funcol.get_rank() == 0 else staged == 3


def full_state():
    state = get_model_state_dict(layer(), options=StateDictOptions(full_state_dict=True))
    assert type(state["weight"]) is torch.Tensor
    assert_close(state["weight"], WHOLE)


def conversion():
    model, seen = layer(), []
    model.weight.register_hook(seen.append)
    model.double()(torch.ones(2, 6).double()).sum().backward()
    assert len(seen) == 1


def saving():
    torch.save(sharded(), file := io.BytesIO())
    file.seek(0)
    assert_close(torch.load(file).full_tensor(), WHOLE)


def checkpointed_draw():
    def block(y):
        return nn.functional.dropout(y, 1e-12).sin()

    def step(x):
        y = x.detach().requires_grad_()
        checkpoint(block, y, use_reentrant=False, preserve_rng_state=False).sum().backward()
        return y.grad

    assert_close(proxy_trace.make_fx(step)(WHOLE)(WHOLE), WHOLE.cos())


# Each feature, a package of PyTorch's, and the names in it of which any one may change.
FEATURES = [
    (view_as_output, "_functorch", "gen_alias_from_base target_meta_tensor"),
    (view_as_input, "_subclasses", "view_from_base fake_t _empty_create_subclass"),
    (unused_output, "_functorch", "CompiledFunction inner_fn"),
    (local_program, "_functorch", "flatten_subclass"),
    (default_stager, "distributed.checkpoint", "_offload_tensor"),
    (blocking_stager, "distributed._state_dict_utils", "_iterate_state_dict"),
    (full_state, "distributed._state_dict_utils", "_iterate_state_dict _gather_state_dict"),
    (conversion, "nn.modules.module", "_apply p_should_use_set_data"),
    (saving, "serialization", "save"),
    (checkpointed_draw, "utils.checkpoint", "recompute_fn CheckpointFunction"),
]


def renamed(code, name):
    """`code` with another name for a function, a class or a variable. Arguments go by position."""

    def new(text):
        return re.sub(rf"\b{name}\b", f"other_{name}", text)

    fields = ("co_varnames", "co_cellvars", "co_freevars")
    changes = {field: tuple(map(new, getattr(code, field))) for field in fields}
    inner = tuple(renamed(c, name) if type(c) is types.CodeType else c for c in code.co_consts)
    names = {"co_name": new(code.co_name), "co_qualname": new(code.co_qualname)}
    return code.replace(co_consts=inner, **names | changes)


def rename(monkeypatch, package, name):
    """Make this process look as if it had just started on a release with that change."""
    modules = [m for key, m in list(sys.modules.items()) if key.startswith(f"torch.{package}")]
    values = [value for module in modules for value in vars(module).values()]
    values += [v for cls in values if issubclass(type(cls), type) for v in vars(cls).values()]
    for value in values:
        function = value.__func__ if type(value) is staticmethod else value
        is_ours = type(function) is types.FunctionType and package in (function.__module__ or "")
        if is_ours and mentions(function.__code__, name):
            monkeypatch.setattr(function, "__code__", renamed(function.__code__, name))
    for module in (frames, proxy_trace._torch):
        for caller in vars(module).values():
            if type(caller) is Caller:
                monkeypatch.setattr(caller, "_is_verified", False)


def mentions(code, name):
    inner = (c for c in code.co_consts if type(c) is types.CodeType)
    own = [*code.co_qualname.split("."), *code.co_varnames]
    return name in own or any(mentions(each, name) for each in inner)


def run(feature):
    torch.compiler.reset()
    with warnings.catch_warnings(action="ignore"):  # PyTorch uses deprecated parts of itself.
        funcol.simulate(feature, 2)


def refused():
    return pytest.raises(Exception, match=f"not supported on torch {re.escape(torch.__version__)}")


def eager_program():
    x = sharded().requires_grad_()
    (x.as_strided((4, 2), (6, 1), 2) * 2).sum().backward()
    assert_close(x.grad.full_tensor()[0], torch.tensor([0.0, 0, 2, 2, 0, 0]))
    assert_close(layer()(WHOLE).full_tensor(), WHOLE @ WHOLE.T)


@pytest.mark.parametrize(
    ("feature", "package", "names"), FEATURES, ids=[row[0].__name__ for row in FEATURES]
)
def test_a_feature_is_right_and_after_a_rename_refused(feature, package, names):
    run(feature)
    for name in names.split():
        with pytest.MonkeyPatch.context() as monkeypatch:
            rename(monkeypatch, package, name)
            with refused():
                run(feature)
            run(eager_program)


def test_a_view_is_refused_if_another_function_remakes_it(monkeypatch):
    runtime_wrappers = torch._functorch._aot_autograd.runtime_wrappers
    known = runtime_wrappers.gen_alias_from_base
    other = types.FunctionType(renamed(known.__code__, known.__name__), known.__globals__)
    other.__defaults__, other.__kwdefaults__ = known.__defaults__, known.__kwdefaults__
    monkeypatch.setattr(runtime_wrappers, known.__name__, other)
    with refused():
        run(view_as_output)


def test_checking_callers_and_marking_nodes_load_no_compiler():
    script = """if True:
        import io, sys, torch, funcol, dtensor, dtensor.parallel
        def rank():
            mesh = dtensor.init_device_mesh("cpu", (2,))
            x = dtensor.DTensor.from_local(torch.ones(2), mesh, [dtensor.Shard(0)])
            torch.save(x, io.BytesIO())
        funcol.simulate(rank, 2)
        assert "torch._dynamo" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", script], timeout=120, check=True)
