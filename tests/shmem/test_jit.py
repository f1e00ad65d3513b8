"""The operations inside `jit`, with threads as PEs."""

import functools
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moeway import shmem
from moeway._jax import private
from support import harness, pes
from support.nesting import WRAPPERS


def shift(box, value, pe):
    """Sends `value` to `pe`, and returns what came from another PE."""
    box = shmem.barrier_all(shmem.put(box, value, pe))
    box, received = shmem.get(box, shmem.my_pe())
    return shmem.barrier_all(box), received


def test_one_program_serves_every_pe_and_every_like_array():
    @jax.jit
    def ring(inbox, flag, pe):
        message = jnp.arange(4, dtype=jnp.bfloat16) + pe
        inbox, flag = shmem.put_signal(inbox, message, flag, -pe - 1, (pe + 1) % 3, offset=pe)
        flag, inbox = shmem.wait_until(flag, "<", 0, inbox)
        flag, sender = shmem.atomic_fetch(flag, pe)
        return shmem.get(inbox, pe, offset=-sender - 1, shape=(2, 2))[1]

    def body(pe):
        arrays = [(shmem.malloc(6, jnp.bfloat16), shmem.malloc(1, np.int64)) for _ in range(2)]
        time.sleep(0.1 * pe)
        return [np.ravel(ring(*pair, pe)).tolist() for pair in arrays]

    assert pes.run(body) == [[[left + i for i in range(4)]] * 2 for left in (2, 0, 1)]


def test_constants_are_put_at_each_launch_and_not_while_tracing():
    def body(pe):
        counter = shmem.malloc(1, np.uint64)

        @jax.jit
        def add_twice_and_return_nothing():
            shmem.atomic_add(counter, 1 << 40, 0)
            shmem.atomic_add(counter, 1 << 40, 0)

        compiled = add_twice_and_return_nothing.lower().compile()
        assert shmem.view(counter)[0] == 0
        for program in (compiled, add_twice_and_return_nothing, add_twice_and_return_nothing):
            program()
        return shmem.view(counter)[0]

    assert pes.run(body, 1) == [6 << 40]


def test_scan_keeps_the_order_of_operations_that_do_not_commute():
    def pass_around(box, value, pe):
        def step(carry, idx):
            box, value = shift(*carry, (pe + 1) % 3)
            return (box, value + idx), value[0]

        return jax.lax.scan(step, (box, value), jnp.arange(50))[1]

    def body(pe):
        # The arrays are large enough that XLA runs what is independent at the same time.
        value = jnp.full(50_000, 1000 * pe)
        return jax.jit(functools.partial(pass_around, pe=pe))(shmem.malloc(50_000, "i4"), value)

    steps = np.arange(50)
    for pe, got in enumerate(pes.run(body)):
        np.testing.assert_array_equal(got, 1000 * ((pe - 1 - steps) % 3) + steps * (steps - 1) // 2)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint], ids=["plain", "checkpoint"])
@pytest.mark.parametrize("outer", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_grad_keeps_the_count_and_the_order(wrap, outer):
    def body(pe):
        tickets, unused, log = (shmem.malloc(5, dtype) for dtype in (np.int64, np.int64, "f4"))

        @wrap
        def step(carry, _):
            tickets, log, x = carry
            # Neither does this depend on the loop, nor does anything depend on it.
            shmem.atomic_add(unused, 1, 0)
            jax.jit(lambda: shmem.atomic_add(unused, 100, 0))()
            tickets, ticket = shmem.atomic_fetch_add(tickets, 1, 0)
            log = shmem.put(log, jax.lax.stop_gradient(x), 0, offset=ticket)
            return (tickets, log, x * (ticket + 2)), None

        def loss(x):
            return jax.lax.scan(step, (tickets, log, x), length=4)[0][2]

        gradient = outer(jax.grad(loss))(jnp.float32(1))
        return gradient, shmem.view(tickets)[0], shmem.view(unused)[0], shmem.view(log).tolist()

    assert pes.run(body, 1) == [(2 * 3 * 4 * 5, 4, 404, [1, 2, 6, 24, 0])]


def test_a_custom_vjp_differentiates_an_exchange():
    def body(pe):
        box = shmem.malloc(2, np.float32)

        @functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
        def rotate(x, by):
            return shift(box, x, (pe + by) % 3)[1]

        rotate.defvjp(lambda x, by: (rotate(x, by), None), lambda by, _, g: (rotate(g, -by),))
        # The cotangent depends on the forward exchange, which orders the two.
        return jax.jit(jax.grad(lambda x: (pe + 1) * jnp.sum(rotate(x, 1) ** 2)))(jnp.ones(2))

    assert [gradient.tolist() for gradient in pes.run(body)] == [[4, 4], [6, 6], [2, 2]]


def test_operations_of_one_function_run_in_its_order_even_on_different_arrays():
    @jax.jit
    def exchange(boxes, signals, pe):
        received = []
        for idx, (box, signal) in enumerate(zip(boxes, signals, strict=True)):
            shmem.put(box, jnp.full(50_000, idx + pe), 1 - pe)
            shmem.atomic_set(signal, 1, 1 - pe)
            shmem.wait_until(signal, "==", 1)
            received.append(shmem.get(box, pe)[1].min())
        return jnp.stack(received)

    def body(pe):
        boxes = [shmem.malloc(50_000, np.int32) for _ in range(8)]
        return exchange(boxes, [shmem.malloc(1, np.int64) for _ in boxes], pe).tolist()

    assert pes.run(body, 2) == [list(range(1, 9)), list(range(8))]


def test_handles_order_the_operations_of_inner_functions():
    send = jax.jit(lambda box, value: shmem.put(box, value, 0))
    receive = jax.jit(lambda box: shmem.get(box, 0))

    @jax.jit
    def rounds(box, values):
        received = []
        for value in values:
            box, got = receive(send(box, jnp.full(50_000, value)))
            received.append(got.mean())
        return jnp.stack(received)

    def body(pe):
        return rounds(shmem.malloc(50_000, np.float32), jnp.arange(12.0)).round().tolist()

    assert pes.run(body, 1) == [list(range(12))]


def test_64_bits_need_x64_only_where_they_would_be_lost():
    def body(pe):
        word = shmem.atomic_set(shmem.malloc(1, np.int64), -(1 << 40), 0)
        fetch = jax.jit(lambda word: shmem.atomic_fetch(word, 0)[1])
        with pytest.raises(Exception, match=f"held {-(1 << 40)}.*jax_enable_x64"):
            fetch(word).block_until_ready()
        with pytest.raises(TypeError, match="jax_enable_x64"):
            jax.jit(lambda word: shmem.get(word, 0))(word)
        with jax.enable_x64():
            word = jax.jit(shmem.atomic_add)(word, np.int64(-(1 << 50)), 0)
            assert fetch(word) == -(1 << 40) - (1 << 50)

    pes.run(body, 1)


def test_traced_numbers_are_checked_and_the_next_call_works():
    put = jax.jit(lambda array, pe, offset: shmem.put(array, jnp.ones(4), pe, offset=offset))

    def body(pe):
        array, guard, freed = (shmem.malloc(32, np.float32) for _ in range(3))
        shmem.free(freed)
        cases = [
            ((array, 1, 0), "there is no PE 1 among 1"),
            ((array, -1, 0), "there is no PE -1 among 1"),
            ((array, 0, 29), "4 elements at offset 29 do not fit in an array of 32"),
            ((array, 0, -1), "4 elements at offset -1 do not fit"),
            ((array, 0, np.uint32(2**32 - 1)), "4 elements at offset 4294967295 do not fit"),
            ((freed, 0, 0), "the array has been freed"),
        ]
        for args, message in cases:
            with pytest.raises(Exception, match=f"shmem.put: rank 0: {message}"):
                jax.block_until_ready(put(*args))
        assert shmem.view(put(array, 0, 28)).tolist() == [0] * 28 + [1] * 4
        assert not shmem.view(guard).any()

    pes.run(body, 1)


def test_what_tracing_can_see_is_refused_then():
    def body(pe):
        array = shmem.malloc(4, np.float32)
        cases = [
            (ValueError, "5 elements do not fit", lambda i: shmem.get(array, 0, offset=i, shape=5)),
            (ValueError, "offset 4", lambda i: shmem.put(array, 1.0, i, offset=4)),
            (TypeError, "pe must be an integer", lambda i: shmem.get(array, i * 1.0)),
            (TypeError, "is int32, but", lambda i: shmem.put(array, jnp.int32(i), 0)),
            (TypeError, "needs the arrays", lambda i: shmem.barrier_all()),
            (TypeError, "outside jit", lambda i: shmem.malloc(4)),
            (TypeError, "outside jit", lambda i: shmem.view(array)),
            (
                TypeError,
                "stop_gradient",
                lambda i: jax.grad(lambda x: shmem.get(shmem.put(array, x, 0), 0)[1][0])(1.0),
            ),
        ]
        for kind, message, function in cases:
            with pytest.raises(kind, match=message):
                jax.jit(function).trace(0)

    pes.run(body, 1)


def test_calls_in_nested_functions_keep_the_written_order_with_no_data_between_them():
    def body(pe):
        counter = shmem.malloc(1, np.int64)

        def draw(x):
            return shmem.atomic_fetch_add(counter, (x.sum() < 1e9).astype(np.int32), 0)[1]

        def late(x):
            for _ in range(3):
                x = jnp.tanh(x @ x)
            return draw(x)

        # Left to itself, XLA would start each call that has no work before it first.
        pairs = [pair for wrap in WRAPPERS for pair in [(wrap(late), draw), (late, wrap(draw))]]
        program = jax.jit(lambda x: [fn(x + idx) for idx, fn in enumerate(np.ravel(pairs))][::-1])
        drawn = program(np.ones((32, 32), np.float32))
        assert np.ravel(drawn).tolist() == list(range(2 * len(pairs)))[::-1]

    pes.run(body, 1)


def test_the_order_costs_a_program_none_of_jaxs_features():
    def body(pe):
        array, x = shmem.put(shmem.malloc(1, np.float32), np.float32([3]), 0), jnp.arange(4.0)

        def limit(i):
            return jax.lax.while_loop(lambda i: i < shmem.get(array, 0)[1][0], lambda i: i + 1, i)

        batched = jax.jit(jax.vmap(limit))
        assert batched(x).tolist() == [3] * 4
        assert batched.lower(x).compile().out_info.shape == (4,)
        with jax.transfer_guard_host_to_device("disallow"):
            batched(x)
        assert jax.jit(jax.lax.composite(limit, "moeway.test"))(x[0]) == 3
        nowhere = jax.NamedSharding(jax.sharding.AbstractMesh((1,), ("own",)), jax.P())
        abstract = batched.trace(jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=nowhere))
        assert "moeway" in abstract.lower(lowering_platforms=("rocm",)).as_text()

    pes.run(body, 1)


def test_a_program_of_several_devices_is_refused_and_runs_no_operation():
    def body(pe):
        counter, mesh = shmem.malloc(1, np.int64), harness.mesh(ep=2)
        sharded = jax.device_put(np.ones(2), jax.NamedSharding(mesh, jax.P("ep")))
        with pytest.raises(ValueError, match="its program spans several devices"):
            jax.jit(lambda x: (shmem.atomic_add(counter, 1, 0), x))(sharded)
        assert shmem.view(counter)[0] == 0

    pes.run(body, 1)


def test_the_error_of_a_program_that_nobody_waits_for_is_logged(caplog):
    @jax.jit
    def put_and_return_nothing(array, x, pe):
        shmem.put(array, jnp.tanh(x @ x)[0], pe)

    def body(pe):
        put_and_return_nothing(shmem.malloc(256, np.float32), np.ones((256, 256), np.float32), 7)
        shmem.barrier_all()

    pes.run(body, 1)
    assert "shmem.put: rank 0: there is no PE 7 among 1" in caplog.text


def test_a_loop_is_refused_if_jax_has_renamed_the_pass_that_would_hoist_its_calls(monkeypatch):
    def body(_):
        counter = shmem.malloc(1, np.int64)

        def loss(x):
            def step(x, _):
                shmem.atomic_add(counter, 1, 0)
                return x * x, None

            return jax.lax.scan(step, x, length=3)[0]

        with pytest.raises(NotImplementedError, match=r"cannot keep moeway_shmem inside a loop"):
            jax.jit(jax.grad(loss)).trace(1.0)

    # JAX itself goes on using the pass, but moeway no longer finds it.
    monkeypatch.setattr(private, "control_flow", None)
    pes.run(body, 1)
