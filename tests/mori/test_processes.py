"""The drop-in with one process for each rank."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moeway import mori
from support import drop_in, hosts, launch, pes, shared_job

#: `make test-mori-full` gives it mori's own value, 4096.
MAX_TOKENS = int(os.environ.get("MOEWAY_TEST_TOKENS", 128))
WORLD_SIZE, HIDDEN, TOP_K, EXPERTS_PER_RANK, SCALE_DIM = 8, 7168, 56, 32, 32


def tokens_of(rank):
    """A random number of tokens, whose rows are windows on one random vector, to be made fast."""
    rng = np.random.default_rng(rank)
    count = MAX_TOKENS if rank == 0 else rng.integers(1, MAX_TOKENS)
    values = rng.normal(size=count + HIDDEN - 1).astype(jnp.bfloat16)
    return (
        np.lib.stride_tricks.sliding_window_view(values, HIDDEN),
        rng.random((count, TOP_K), np.float32),
        rng.random((count, SCALE_DIM)).astype(jnp.float8_e4m3fnuz),
        rng.random((count, WORLD_SIZE * EXPERTS_PER_RANK)).argsort()[:, :TOP_K].astype(np.int32),
    )


def program_written_for_mori():
    rank = launch.index()
    mori.jax.shmem_init_attr(rank, WORLD_SIZE)
    config = mori.cpp.EpDispatchCombineConfig(
        *(rank, WORLD_SIZE, HIDDEN, SCALE_DIM, 1, 4, MAX_TOKENS, EXPERTS_PER_RANK, TOP_K),
        warp_num_per_block=8,
        block_num=80,
        rdma_block_num=16,
    )
    op = mori.jax.EpDispatchCombineOp(config)

    @jax.jit
    def layer(x, weights, scales, ids):
        rows, row_ids, count, row_weights, row_scales = op.dispatch(x, weights, scales, ids)
        sources = op.get_dispatch_src_token_pos(count)
        received = (rows, row_weights, row_scales, row_ids)
        return received, count, sources, op.combine(rows, row_weights, row_ids)

    x, weights, _, ids = own = tokens_of(rank)
    received, count, sources, (sums, weight_sums) = jax.device_get(layer(*own))

    # Any order of rows is legal, so each is checked against the token that its source names.
    senders, tokens = np.divmod(sources[:count], config.max_num_tokens_to_send())
    assert set(senders) <= set(range(WORLD_SIZE))
    for sender in range(WORLD_SIZE):
        sent, rows = tokens_of(sender), np.flatnonzero(senders == sender)
        bound_here = np.flatnonzero((sent[3] // EXPERTS_PER_RANK == rank).any(1))
        np.testing.assert_array_equal(np.sort(tokens[rows]), bound_here)
        for got, source in zip(received, sent, strict=True):
            assert got[rows].tobytes() == source[tokens[rows]].tobytes()

    copies = np.float32([[len(set(each))] for each in ids // EXPERTS_PER_RANK])
    assert sums[: len(x)].tobytes() == (x.astype(np.float32) * copies).astype(x.dtype).tobytes()
    np.testing.assert_allclose(weight_sums[: len(x)], weights * copies, rtol=1e-6)
    assert sums.shape == (MAX_TOKENS, HIDDEN) and not sums[len(x) :].view(np.uint16).any()
    mori.jax.shmem_finalize()
    return len(x)


def test_a_program_written_for_mori_runs_on_eight_ranks_at_the_sizes_of_its_own_test():
    env = {"MORI_SHMEM_HEAP_SIZE": "16G"}
    assert len(set(launch.run(program_written_for_mori, processes=WORLD_SIZE, env=env))) > 4


def on_global_arrays():
    rank, world_size = launch.index(), jax.process_count()
    mori.jax.shmem_init_attr(rank, world_size)
    drop_in.check_global_arrays(drop_in.config(rank, world_size), [9, 2, 5])
    mori.jax.shmem_finalize()


def test_each_process_acts_on_its_own_copy_of_a_global_array():
    launch.run(on_global_arrays, processes=3)


def as_a_rank():
    mori.jax.shmem_init_attr(launch.index(), jax.process_count())
    yield
    mori.jax.shmem_finalize()


def own_config(**changes):
    return drop_in.config(launch.index(), jax.process_count(), **changes)


def every_kernel_type_and_quantisation_has_the_references_bits():
    for idx, kernel in enumerate(mori.cpp.EpDispatchCombineKernelType):
        config = own_config(kernel_type=kernel, quant_type=list(drop_in.Quant)[idx % 4])
        counts = np.roll([9, 0, 5, 9, 1], idx)[: config.world_size]
        drop_in.check_round_trip(config, drop_in.inputs(config, counts, seed=idx), hosts.TWO_BY_TWO)


def a_dispatch_works_inside_a_shard_map():
    config = own_config()
    op, mesh = mori.jax.EpDispatchCombineOp(config), jax.sharding.Mesh(jax.devices(), "ep")
    everyone = drop_in.inputs(config, [9] * config.world_size)

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=(), out_specs=jax.P("ep"))
    def dispatch():
        return op.dispatch(*everyone[config.rank])[0]

    drop_in.assert_same(dispatch().addressable_data(0), drop_in.dispatched(config, everyone)[0][0])


def bytes_sent():
    """The bytes that this process's host has sent over the test network."""
    with open("/proc/self/net/dev") as table:
        return next(int(line.split()[9]) for line in table if "eth0:" in line)


def each_token_crosses_once_each_way():
    # Every token goes to every rank.
    sizes = {"hidden_dim": 4096, "max_num_inp_token_per_rank": 128, "num_experts_per_rank": 1}
    op = mori.jax.EpDispatchCombineOp(own_config(**sizes))
    x, ids = np.ones((128, 4096), np.float32), np.tile(np.arange(4), (128, 1))
    mori.shmem.shmem_barrier_all()
    before = bytes_sent()
    mori.shmem.shmem_barrier_all()
    sums, _ = op.combine(op.dispatch(x, None, None, ids)[0], None, ids)
    assert (np.asarray(sums) == 4).all()
    mori.shmem.shmem_barrier_all()
    rows_sent = (bytes_sent() - before) / x[0].nbytes
    # A host sends the tokens of its two ranks, and a sum for each token of the other two.
    assert 4 * 128 <= rows_sent < 1.25 * 4 * 128, rows_sent


CHECKS = [
    every_kernel_type_and_quantisation_has_the_references_bits,
    a_dispatch_works_inside_a_shard_map,
    each_token_crosses_once_each_way,
]


@pytest.fixture(scope="module")
def job():
    with hosts.make() as network:
        return shared_job.run(CHECKS, around=as_a_rank, **network.options())


@pytest.mark.parametrize("check", CHECKS)
def test_on_two_hosts_of_two_ranks(job, check):
    job.assert_passed(check)


def threads_of_one_host(placement):
    def as_rank(idx):
        rank = [rank for rank, host in enumerate(placement) if host == launch.index()][idx]
        mori.jax.shmem_init_attr(rank, len(placement))
        config = drop_in.config(rank, len(placement), num_experts_per_token=6)
        drop_in.check_round_trip(config, drop_in.inputs(config, [9, 3, 0, 9, 8, 7]), placement)
        mori.jax.shmem_finalize()
        return rank

    return pes.on_threads(as_rank, placement.count(launch.index()))


def test_a_round_trip_has_the_references_bits_on_three_hosts_with_unequal_numbers_of_ranks():
    ranks = hosts.run(threads_of_one_host, (0, 1, 1, 2, 1, 0), placement=(0, 1, 2), devices=3)
    assert ranks == [[0, 5], [1, 2, 4], [3]]
