import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kdcache.stream.encodings import make_encoding
from kdcache.stream.order import Share, batch_edges, windows

seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)
seeds = st.integers(0, 2**31)


def random_rows(seed, shape, scale=1.0):
    return torch.randn(3, *shape, generator=torch.Generator().manual_seed(seed)) * scale


@seeded
@given(
    seeds,
    st.lists(st.integers(1, 9), min_size=1, max_size=3),
    st.sampled_from([1, -1]),
    st.sampled_from([0, 1e-6, 1, 1e4]),
)
def test_dense_encodings_keep_their_error_bounds(seed, shape, axis, scale):
    rows = random_rows(seed, shape, scale)
    spread = rows.amax(axis, keepdim=True) - rows.amin(axis, keepdim=True)
    bounds = {"fp32": 0, "fp16": rows.abs() / 2048 + 1e-7, "int8": spread / 509 + 1e-6 * scale}
    for name, bound in bounds.items():
        encoding = make_encoding(name, tuple(shape), axis)
        parts = encoding.encode(rows)
        assert {k: v.shape[1:] for k, v in parts.items()} == {
            k: v.shape for k, v in encoding.parts().items()
        }
        assert ((encoding.decode(parts) - rows).abs() <= bound).all()


@seeded
@given(seeds, st.sampled_from([40, 300, 70_000]), st.integers(1, 32), st.floats(1, 10))
def test_top_k_keeps_the_top_and_the_mass_of_the_tail(seed, classes, count, temperature):
    rows = random_rows(seed, (classes,), 2)
    encoding = make_encoding(f"top{count}", (classes,), -1)
    decoded = encoding.decode(encoding.encode(rows), temperature)
    top = rows.topk(count).indices
    torch.testing.assert_close(decoded.gather(1, top), rows.gather(1, top), atol=0.01, rtol=0)
    masses = [1 - (x / temperature).softmax(1).gather(1, top).sum(1) for x in (rows, decoded)]
    torch.testing.assert_close(*masses, atol=0.01, rtol=0)


@pytest.mark.parametrize(("classes", "most"), [(1000, 160), (100_000, 210)])
def test_top32_is_small(classes, most):
    assert (
        sum(part.row_bytes for part in make_encoding("top32", (classes,), -1).parts().values())
        <= most
    )


@seeded
@given(
    seeds,
    st.integers(1, 40),
    st.integers(1, 9),
    st.integers(1, 30),
    st.integers(1, 4),
    st.integers(1, 4),
)
def test_consumers_share_every_row_once_and_ranks_take_equal_steps(
    seed, spans, window, batch, ranks, workers
):
    served = np.random.default_rng(seed).random(spans * 8) < 0.8
    served[:ranks] = True
    slots, steps = [], [0] * ranks
    for rank in range(ranks):
        for worker in range(workers):
            edges = batch_edges(served.sum(), batch, Share(rank, ranks, worker, workers))
            assert (np.diff(edges) > 0).all() and (np.diff(edges) <= batch + (ranks > 1)).all()
            steps[rank] += len(edges) - 1
            for piece in windows(served, 8, window, [seed], edges[0], edges[-1]):
                assert len(piece.spans) <= window
                slots += piece.slots(8).tolist()
    assert len(set(steps)) == 1
    assert sorted(slots) == np.flatnonzero(served).tolist()
    assert slots == [
        s for w in windows(served, 8, window, [seed], 0, len(slots)) for s in w.slots(8)
    ]


@pytest.mark.parametrize(("name", "shape"), [("top3", (6,)), ("anchors3", (6, 1))])
def test_a_swap_at_the_edge_of_a_sparse_row_is_excused_and_a_newcomer_is_not(name, shape):
    encoding = make_encoding(name, shape, -1)
    built, swapped, risen = (
        torch.tensor([8, 7, third, fourth, 1, 0]).view(1, *shape)
        for third, fourth in ((5.01, 5.0), (5.0, 5.01), (5.01, 9.0))
    )
    cached = encoding.decode(encoding.encode(built))
    assert encoding.differences(swapped, cached) < 0.01
    assert encoding.differences(risen, cached) > 0.2
