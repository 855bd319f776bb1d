"""Several tensors that move with one collective, against the plain tensors."""

import pytest
from oracle import assert_same, collectives, on_mesh, sample

from dtensor import Shard
from dtensor._moves.batch import Batch, dealt

# With three ranks, the last has nothing of the second.
SPLITS = [(sample(5, 2), 0), (sample(3, 2), 1), (sample(7), 0)]


def chunk(tensor, dim, ways, index):
    chunks = tensor.chunk(ways, dim)
    return chunks[index] if index < len(chunks) else tensor.narrow(dim, 0, 0)


@pytest.mark.parametrize("ways", [1, 3])
def test_a_gather_and_a_reduce_scatter_take_one_collective_each(ways):
    def rank(mesh):
        own, wholes = mesh.get_rank(), [tensor for tensor, _ in SPLITS]
        batch = Batch([dealt(tuple(t.shape), Shard(dim), ways, own) for t, dim in SPLITS], mesh)
        parts = [chunk(tensor, dim, ways, own) for tensor, dim in SPLITS]

        gathered, counts = collectives(lambda: batch.wholes(batch.all_gather(batch.pack(parts))))
        assert_same(gathered, wholes)
        assert sum(counts.values()) == (ways > 1)

        buffer = batch.zeros(wholes[0], wholes[0].dtype)
        for _ in range(2):
            batch.add(buffer, [(wholes[0], 0.5), None, (wholes[2], own)])
        sums, counts = collectives(lambda: batch.unpack(batch.reduce_scatter(buffer)))
        assert_same(sums, [parts[0] * ways, parts[1] * 0, parts[2] * ways * (ways - 1)])
        assert sum(counts.values()) == (ways > 1)

    on_mesh(rank, (ways,))
