"""Operators on images, by batch and by channel."""

import functools

import pytest
import torch
import torch.nn.functional as F
from oracle import (
    S0,
    S1,
    P,
    R,
    check,
    check_all,
    on_every_device,
    on_mesh,
    only_on_cpu,
    place,
    sample,
)

from dtensor import Shard

pytestmark = on_every_device

CONVOLUTIONS = {
    "plain": (functools.partial(F.conv2d, padding=1, stride=2), (3, 6, 4, 5), (5, 6, 3, 2), (5,)),
    "grouped": (functools.partial(F.conv1d, groups=3), (3, 6, 5), (9, 2, 2), (9,)),
    "depthwise": (functools.partial(F.conv1d, groups=6, dilation=2), (3, 6, 5), (6, 1, 2), (6,)),
    "transposed": (functools.partial(F.conv_transpose1d, stride=2), (3, 6, 4), (6, 5, 3), (5,)),
    "both": (functools.partial(F.conv_transpose1d, groups=2), (3, 6, 4), (6, 2, 3), (4,)),
    "volume": (F.conv3d, (3, 2, 3, 2, 2), (1, 2, 2, 1, 2), (1,)),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions(name):
    fn, *shapes = CONVOLUTIONS[name]
    tensors = [sample(*shape) for shape in shapes]
    assert check(fn, *tensors, placements=[S0, R, R], mesh_shape=(4,), strict=True) == (S0,)
    check_all(fn, *tensors, mesh_shape=(3,), limit=8)
    check_all(fn, *tensors, mesh_shape=(2, 2), limit=8)


@pytest.mark.parametrize(
    ("name", "placements", "result"),
    [
        ("plain", [R, S0, S0], S1),
        ("plain", [S1, S1, R], P),
        ("transposed", [R, S1, S0], S1),
        ("transposed", [S1, S0, R], P),
        ("depthwise", [S1, S0, S0], S1),
        ("grouped", [Shard(1, unit=2), Shard(0, unit=3), R], S1),
    ],
    ids=str,
)
def test_convolutions_by_channel(name, placements, result):
    fn, *shapes = CONVOLUTIONS[name]
    tensors = [sample(*shape) for shape in shapes]
    assert check(fn, *tensors, placements=placements, mesh_shape=(4,), strict=True) == (result,)


def test_channels_that_do_not_fit_raise_on_every_rank():
    x, weight = sample(1, 1, 4), sample(2, 3, 2)

    def rank(mesh):
        with pytest.raises(RuntimeError, match="to have 3 channels"):
            F.conv1d(place(x, mesh, S0), weight)

    on_mesh(rank)


def unpool(x):
    return F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2)


def fractional(x):
    numbers = torch.linspace(0.1, 0.9, 30, dtype=x.dtype, device=x.device).view(3, 5, 2)
    return F.fractional_max_pool2d(x, 2, output_size=(2, 3), _random_samples=numbers)


def resized(mode, **options):
    return functools.partial(F.interpolate, scale_factor=1.5, mode=mode, **options)


BY_PLANE = {
    "max": lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True),
    "max 1d": lambda x: F.max_pool1d(x.flatten(2), 3),
    "max 3d": lambda x: F.max_pool3d(x[:, :, None], (1, 2, 2)),
    "average": lambda x: F.avg_pool2d(x, 3, 1, 1),
    "average 3d": lambda x: F.avg_pool3d(x[:, :, None], (1, 2, 2)),
    "adaptive average": lambda x: F.adaptive_avg_pool2d(x, (3, 4)),
    "global average": lambda x: F.adaptive_avg_pool2d(x, 1),
    "adaptive max": lambda x: F.adaptive_max_pool2d(x, (3, 4)),
    "fractional": fractional,
    "unpool": unpool,
    "nearest": resized("nearest"),
    "exact": resized("nearest-exact"),
    "bilinear": resized("bilinear", antialias=True),
    "bicubic": resized("bicubic", align_corners=True),
    "linear": lambda x: resized("linear")(x.flatten(2)),
    "trilinear": lambda x: resized("trilinear")(x[:, :, None]),
    "unfold": lambda x: F.unfold(x, 2),
    "fold": lambda x: F.fold(F.unfold(x, 2), (4, 6), 2),
}


@pytest.mark.parametrize("name", BY_PLANE)
def test_operators_on_planes(name):
    x = sample(3, 5, 4, 6)
    check(BY_PLANE[name], x, placements=[[S0, S1]], mesh_shape=(2, 2), strict=True)
    check_all(BY_PLANE[name], x, mesh_shape=(4,), limit=3)


def test_images_without_a_batch():
    def pool(x):
        return F.max_pool2d(x, 2), F.avg_pool2d(x, 2), F.unfold(x, 2), unpool(x)

    check(pool, sample(3, 4, 4), placements=[S0], strict=True)


def test_averages_of_integers_are_rounded_once():
    only_on_cpu("CUDA has no such kernel for integers.")
    check(lambda x: F.avg_pool2d(x, 2), sample(2, 4, 4, dtype=torch.int64), placements=[P])


@pytest.mark.parametrize("align_corners", [False, True], ids=["PyTorch's kernel", "cuDNN's"])
def test_grid_sample(align_corners):
    fn = functools.partial(F.grid_sample, align_corners=align_corners)
    tensors = sample(3, 2, 4, 4), torch.rand(3, 5, 2, 2, dtype=torch.float64) * 2 - 1
    for placements in ([S0, S0], [S1, R], [R, S1]):
        check(fn, *tensors, placements=placements, strict=True)
    check_all(fn, *tensors, mesh_shape=(2, 2), limit=8)


def test_affine_grid():
    fn = functools.partial(F.affine_grid, size=[3, 1, 4, 2], align_corners=False)
    assert check(fn, sample(3, 2, 3), placements=[S0], strict=True) == (S0,)
