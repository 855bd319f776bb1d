"""Several tensors that move with one collective, against the plain tensors."""

import pytest
import torch
from oracle import assert_same, collectives, on_mesh, sample

from dtensor import Shard
from dtensor._moves.batch import Batch, dealt
from dtensor._moves.buffers import Buffers

SPLITS = {
    "even": [(sample(10, 2), 0), (sample(3, 5, 2).transpose(0, 2), 1), (sample(15), 0)],
    # With five ranks, the last two have nothing of the second.
    "padded": [(sample(9, 2), 0), (sample(3, 3), 1), (sample(7), 0)],
    "too uneven to pad": [(sample(2, 5000), 0), (sample(3, 3), 1), (sample(7), 0)],
}


def chunk(tensor, dim, ways, index):
    chunks = tensor.chunk(ways, dim)
    return chunks[index] if index < len(chunks) else tensor.narrow(dim, 0, 0)


@pytest.mark.parametrize("is_counted", [False, True])
@pytest.mark.parametrize("case", SPLITS)
@pytest.mark.parametrize("ways", [1, 5])
def test_a_gather_and_a_reduce_scatter_take_one_collective_each(ways, case, is_counted):
    def once(fn):
        if not is_counted:
            return fn()
        result, counts = collectives(fn)
        assert sum(counts.values()) == (ways > 1)
        return result

    def rank(mesh):
        own, wholes = mesh.get_rank(), [tensor for tensor, _ in SPLITS[case]]
        deals = [dealt(tuple(t.shape), Shard(dim), ways, own) for t, dim in SPLITS[case]]
        batch = Batch(deals, mesh, wholes[0].dtype)
        parts = [chunk(tensor, dim, ways, own) for tensor, dim in SPLITS[case]]
        assert_same(once(lambda: batch.wholes(batch.all_gather(batch.pack(parts)).wait())), wholes)

        terms = [(wholes[0], 0.5), None, (wholes[2], own)]
        batch.add(buffer := batch.filled(wholes[0], terms), terms)
        sums = once(lambda: batch.unpack(batch.reduce_scatter(buffer).wait()))
        assert_same(sums, [parts[0] * ways, parts[1] * 0, parts[2] * ways * (ways - 1)])

    on_mesh(rank, (ways,))


HOLDERS = {
    "a view": lambda tensor: tensor[1:],
    "its data": lambda tensor: tensor.data,
    "its storage": torch.Tensor.untyped_storage,
    "an array": torch.Tensor.numpy,
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_buffer_is_used_again_only_once_nothing_holds_it(holder):
    buffers = Buffers()
    first = buffers.allocate(torch.empty(0), (2**16,)).fill_(7)
    address, held = first.data_ptr(), HOLDERS[holder](first)
    del first
    second = buffers.allocate(torch.empty(0), (2**16,)).fill_(3)
    assert second.data_ptr() != address
    del second, held
    assert buffers.allocate(torch.empty(0), (2, 2**15)).eq(3).all()


def test_buffers_of_ever_new_sizes_do_not_add_up():
    buffers = Buffers()
    for length in range(2**16, 2**16 + 50):
        buffers.allocate(torch.empty(0), (length,))
    many = [buffers.allocate(torch.empty(0), (2**16,)) for _ in range(50)]
    del many
    assert sum(each.nbytes for each in buffers._kept) <= 6 * 4 * length
