"""The reference and the CPU path against the definition of the draws, and against the contract."""

import random

import plain_sampler
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from plain_sampler import MODES, Job

import tkernels as tk
from tkernels.ops.sampling import draws

BACKENDS = ["torch", "auto"]


def test_the_words_are_those_of_splitmix64():
    published = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    assert [word % 2**64 for word in draws.step(torch.tensor(1234567), torch.arange(3)).tolist()] == published


def test_a_bounded_draw_is_the_high_half_of_the_product():
    rng = random.Random(0)
    pairs = [(rng.getrandbits(64), rng.getrandbits(bits)) for bits in range(1, 64) for _ in range(20)]
    pairs += [(word, bound) for word in (0, 2**63, 2**64 - 1) for bound in (1, 2**32 - 1, 2**32, 2**63 - 1)]
    words, bounds = torch.tensor([(draws.signed(word), bound) for word, bound in pairs]).T
    assert draws.below(words, bounds).tolist() == [word * bound >> 64 for word, bound in pairs]


@pytest.mark.parametrize("backend", BACKENDS)
@settings(max_examples=120)
@given(
    mode=st.sampled_from(list(MODES)),
    sizes=st.tuples(st.integers(1, 40), st.integers(0, 400), st.integers(0, 8), st.integers(0, 99)),
    fanouts=st.lists(st.sampled_from([-1, 0, 1, 2, 3, 7, 40]), max_size=3),
    random_seed=st.integers(-(2**63), 2**64),
)
def test_every_mode_follows_the_definition(backend, mode, sizes, fanouts, random_seed):
    job = Job(mode, *sizes)
    with tk.backend(backend):
        actual = job.run(fanouts, random_seed)
    assert actual == job.expected(fanouts, random_seed)
    nodes, src, dst, edges = (torch.tensor(field, dtype=torch.int64) for field in actual[:4])
    assert torch.equal(job.edge_index[:, edges], torch.stack([nodes[src], nodes[dst]]))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("degree", [10_001, 20_000, 2**31 + 2**30])
def test_a_fanout_of_ten_thousand_at_any_degree(backend, degree):
    row = torch.frombuffer(plain_sampler.untouched_zeros(4 * degree), dtype=torch.int32)
    graph = tk.Graph.from_csc(torch.tensor([0, degree]), row)
    with tk.backend(backend):
        sample = tk.sample_neighbors(graph, torch.tensor([0]), [10_000], random_seed=3)
    assert sample.edges.tolist() == plain_sampler.offsets(3, 0, 0, degree, 10_000)
