"""Stamped rounds of `moeway.shmem` and `moeway.mori` between processes that are delayed at random.

`make soak-shmem` runs 10,000 of them.
"""

import os
import time

import jax
import jax.numpy as jnp
import numpy as np

from moeway import mori, shmem
from support import drop_in, launch

NUM_ROUNDS = int(os.environ.get("MOEWAY_TEST_ROUNDS", 300))
NUM_PES, MAX_TOKENS = 3, 9


def soak():
    pe = launch.index()
    mori.jax.shmem_init_attr(pe, NUM_PES)
    config, rng = drop_in.config(pe, NUM_PES), np.random.default_rng(pe)
    op, left, right = mori.jax.EpDispatchCombineOp(config), (pe - 1) % NUM_PES, (pe + 1) % NUM_PES
    inbox, arrived = shmem.malloc(4096, np.int32), shmem.malloc(1, np.int64)
    dispatch, combine = jax.jit(op.dispatch), jax.jit(op.combine)

    @jax.jit
    def send(stamp):
        shmem.put_signal(inbox, jnp.full(4096, stamp * NUM_PES + pe), arrived, stamp, right)

    @jax.jit
    def receive(stamp):
        return shmem.get(shmem.wait_until(arrived, "==", stamp, inbox)[1], pe)[1]

    def delay(stamp, phase):
        # Each rank is late at each phase in turn, and any may be at random.
        if stamp % (5 * NUM_PES) == 5 * pe + phase or rng.random() < 0.05:
            time.sleep(rng.random() * 0.002)

    for stamp in range(1, NUM_ROUNDS + 1):
        if stamp == NUM_ROUNDS // 5:
            settled = launch.usage()
        everyone = drop_in.inputs(config, [MAX_TOKENS] * NUM_PES, np.float32, seed=stamp)
        delay(stamp, 0)
        send(stamp)
        delay(stamp, 1)
        assert (np.asarray(receive(stamp)) == stamp * NUM_PES + left).all()
        delay(stamp, 2)
        received = dispatch(*everyone[pe])
        drop_in.assert_same(received, drop_in.dispatched(config, everyone)[0])
        delay(stamp, 3)
        sums = combine(drop_in.expert(np.asarray(received[0]), pe), None, received[1])[0]
        drop_in.assert_same(sums, drop_in.combined(config, everyone[pe][0], everyone[pe][3]))
        delay(stamp, 4)
        scratch = shmem.malloc(1 + stamp % 5000, np.int32)
        shmem.barrier_all(shmem.put(scratch, stamp, right, offset=scratch.size - 1))
        assert shmem.view(scratch).sum() == stamp
        shmem.free(scratch)
    final = launch.usage()
    mori.jax.shmem_finalize()
    return settled, final


def test_every_stamp_is_right_and_nothing_grows():
    for (memory, descriptors), final in launch.run(soak, processes=NUM_PES, timeout=1700):
        print(f"{NUM_ROUNDS} rounds: {memory >> 10} to {final[0] >> 10} KiB resident, ", end="")
        print(f"{descriptors} to {final[1]} descriptors")
        assert final[0] - memory < 8 << 20 and final[1] <= descriptors
