"""The stand-in for `ragged_all_to_all`, against the primitive's documented semantics."""

import functools

import jax
import numpy as np
from xla_backend import stand_in

from support import harness


@functools.cache
def exchange(num_ranks):
    stand_in.install_primitive()
    program = harness.Program(
        functools.partial(jax.lax.ragged_all_to_all, axis_name="ep"), harness.mesh(ep=num_ranks)
    )

    def run(*arrays):
        flat = (np.concatenate(np.asarray(x, np.int32)) for x in arrays)
        return np.array(np.split(program(*flat), num_ranks))

    return run


#: The example in the docstring of `jax.lax.ragged_all_to_all`, with a row for each rank.
EXAMPLE = {
    "operand": [[1, 2, 2], [3, 4, 0]],
    "output": [[0, 0, 0, 0], [0, 0, 0, 0]],
    "input_offsets": [[0, 1], [0, 1]],
    "send_sizes": [[1, 2], [1, 1]],
    "output_offsets": [[0, 0], [1, 2]],
    "recv_sizes": [[1, 1], [2, 1]],
}


def test_the_documented_example_gives_the_documented_result():
    assert exchange(2)(*EXAMPLE.values()).tolist() == [[1, 3, 0, 0], [2, 2, 4, 0]]


def test_random_slices_land_where_their_senders_say_and_leave_the_rest():
    rng, num_ranks, per_rank = np.random.default_rng(0), 3, 2
    for _ in range(20):
        operand, output = rng.integers(100, 999, (3, 8, 2)), rng.integers(-99, 0, (3, 24, 2))
        # Indexed by sender, receiver and slice.
        sizes, begins = rng.integers(0, 4, (2, num_ranks, num_ranks, per_rank))
        landings = np.stack([4 * rng.permutation(6).reshape(3, 2) for _ in range(3)], axis=1)
        want = output.copy()
        for (sender, receiver, _), size, begin, landing in zip(
            np.ndindex(sizes.shape), sizes.flat, begins.flat, landings.flat, strict=True
        ):
            want[receiver, landing : landing + size] = operand[sender, begin : begin + size]
        tables = (x.reshape(num_ranks, -1) for x in (begins, sizes, landings, sizes.swapaxes(0, 1)))
        np.testing.assert_array_equal(exchange(num_ranks)(operand, output, *tables), want)


def test_a_call_that_xla_leaves_undefined_gives_garbage():
    for change in [
        {"recv_sizes": [[1, 1], [1, 1]]},
        {"input_offsets": [[0, 2], [0, 1]]},
        {"output_offsets": [[0, 0], [1, 4]]},
        {"output_offsets": [[0, 0], [1, 1]]},
    ]:
        assert (exchange(2)(*{**EXAMPLE, **change}.values())[1] == stand_in.GARBAGE).all(), change
