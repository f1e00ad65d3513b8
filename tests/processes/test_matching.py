"""Calls between processes meet their peers with no collective, or all get the same error."""

import concurrent.futures
import dataclasses
import os
import random
import re
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import serialize_executable
from processes.test_verbs import expected, operands, round_trip

import moeway
from support import harness, launch
from support.model import late

#: `make soak-verbs` raises it.
ROUNDS = int(os.environ.get("MOEWAY_TEST_OVERLAPPING_ROUNDS", "400"))


def in_a_job(check, *args, **options):
    return launch.run(check, *args, processes=2, devices=2, **options)


def assert_own_shards(got, want):
    for shard in got.addressable_shards:
        harness.assert_same_bits(np.asarray(shard.data), want[shard.index])


def compile_on_every_kind_of_mesh():
    some = jax.sharding.Mesh(jax.devices()[::-2], "ep")
    for mesh, is_abstract in [(harness.mesh(), False), (some, False), (some, True)]:
        x, ids = operands(mesh.size)
        program = harness.Program(round_trip, mesh.abstract_mesh if is_abstract else mesh)
        with jax.set_mesh(mesh):
            arrays = harness.put((x, ids), mesh)
            compiled = program.jitted.lower(*arrays).compile()
        text = compiled.as_text()
        assert "moeway_combine" in text and not re.search("all-|collective-", text)
        assert_own_shards(compiled(*arrays), expected(x, ids, mesh.size))


def test_a_verb_holds_no_collective_on_any_mesh():
    in_a_job(compile_on_every_kind_of_mesh)


def copies(xs, ids, delays):
    """Round trips that differ only in their data, so that a swap would raise no error."""
    inner = jax.jit(round_trip)
    nested = jax.jit(lambda a, b: [inner(a, ids), inner(b, ids)])
    xs = [late(x, delay) for x, delay in zip(xs, delays[0], strict=True)]
    return [
        *nested(xs[0], xs[1]),
        *nested(xs[2], xs[3]),
        *lax.scan(lambda _, x: (None, inner(x, ids)), None, jnp.stack(xs[4:7]), unroll=2)[1],
        lax.cond(ids.min() >= 0, inner, lambda x, ids: -inner(x, ids), xs[7], ids),
        jax.checkpoint(inner)(xs[8], ids),
    ]


def run_copies_however_they_were_compiled(cache):
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_compilation_cache_dir", cache)
    (x, ids), rng = operands(4, hidden=256), np.random.default_rng(0)
    xs = [x * 2**idx for idx in range(9)]

    def arguments():
        delays = rng.choice(np.int32([0, 20_000]), (4, len(xs)))
        return harness.put((xs, ids, delays), harness.mesh())

    def compiled(fn=copies):
        return harness.Program(lambda *args: fn(*args)).jitted.lower(*example).compile()

    example, checks = arguments(), moeway.export_checks()
    exported = jax.export.export(harness.Program(copies).jitted, disabled_checks=checks)(*example)
    twice = jax.jit(
        lambda xs, *rest: exported.call(xs[::-1], *rest)[::-1] + exported.call(xs, *rest)
    )
    fresh = compiled()
    loaded = serialize_executable.deserialize_and_load(*serialize_executable.serialize(fresh))
    with concurrent.futures.ThreadPoolExecutor() as pool:
        # These come from the cache in the first process, which alone writes to it.
        programs = [fresh, loaded, twice, *pool.map(compiled, [copies] * 2)]
    for program in programs * 3:
        results = program(*arguments())
        for got, x in zip(results, xs * (len(results) // len(xs)), strict=True):
            assert_own_shards(got, expected(x, ids, 4))


def test_copies_of_a_call_meet_their_own_peers_however_they_were_compiled(tmp_path):
    in_a_job(run_copies_however_they_were_compiled, str(tmp_path))


def overlapping_rounds():
    """Keeps two launches in flight, each at random on devices 0 and 2 or on all four."""
    meshes = jax.sharding.Mesh(jax.devices()[::2], "ep"), harness.mesh()
    together, alone = random.Random(0), random.Random(1 + jax.process_index())

    def trip(x, ids, delays):
        routing = harness.route(late(ids, delays[0, 0]), num_experts=4)
        rows = moeway.dispatch(late(x, delays[0, 1]), routing)
        return moeway.combine(late(rows, delays[0, 2]), routing)

    def prepare(mesh):
        program, ids = harness.Program(trip, mesh), operands(mesh.size)[1][:, :1]
        rng = np.random.default_rng(mesh.size)
        delays = rng.choice(np.int32([0, 0, 2000, 30_000]), (16, mesh.size, 3))
        return program, [program.put(ids, each) for each in delays]

    programs, in_flight = [prepare(mesh) for mesh in meshes], []
    for stamp in range(ROUNDS):
        program, choices = together.choice(programs)
        x = np.arange(6 * program.mesh.size * 64, dtype=np.float32).reshape(-1, 64) + stamp
        if alone.random() < 0.1:
            time.sleep(alone.uniform(0, 0.002))
        in_flight.append((program.jitted(*program.put(x), *together.choice(choices)), x))
        while stamp % 2 and in_flight:
            assert_own_shards(*in_flight.pop())


def test_launches_on_meshes_that_share_some_devices_may_overlap():
    in_a_job(overlapping_rounds, timeout=240 + ROUNDS / 50)


def error_of_all(call):
    """The message of an error, once every process has been seen to get the same."""
    message = harness.error_of(call, (jax.errors.JaxRuntimeError, ValueError)).splitlines()[0]
    assert len(set(harness.all_gather(message[message.index("moeway.") :]))) == 1
    return message


def change_a_routing():
    def changed(x, ids, offset):
        routing = harness.route(ids, num_experts=4)
        used = routing.source >= 0
        routing = dataclasses.replace(routing, source=routing.source + used * offset)
        return moeway.combine(moeway.dispatch(x, routing), routing)

    program, (x, ids) = harness.Program(changed), operands(4)
    for offsets, cause in [
        ([0, 0, 1000, 0], "moeway.dispatch: rank 2: the routing points to a row that does not"),
        ([0, -1, 0, 0], "moeway.dispatch: the routings of the ranks do not belong together"),
    ]:
        assert cause in error_of_all(lambda offsets=offsets: program(x, ids, np.int32(offsets)))
        harness.assert_same_bits(program(x, ids, np.zeros(4, np.int32)), expected(x, ids, 4))


def test_a_routing_that_one_rank_has_changed_is_an_error_for_all_and_the_next_call_works():
    in_a_job(change_a_routing)


def carry_a_placeholder():
    def pipelined(x, ids):
        def step(routing, _):
            rows = moeway.dispatch(x, routing)
            return harness.route(ids, num_experts=4), moeway.combine(rows, routing)

        first = jax.tree.map(jnp.zeros_like, harness.route(ids, num_experts=4))
        return tuple(lax.scan(step, first, length=2)[1])

    x, ids = operands(4)
    void, out = harness.run(pipelined, x, ids)
    harness.assert_same_bits(void, np.zeros_like(void))
    harness.assert_same_bits(out, expected(x, ids, 4))


def test_a_routing_of_zeros_may_be_the_first_carry_of_a_loop():
    in_a_job(carry_a_placeholder)


def fail_in_the_other_back_end():
    def mixed(x, ids, other_ids, steps, work):
        other = harness.route(other_ids, num_experts=4, backend="xla")
        # The native verbs have work before them, so that XLA runs them beside the other route.
        for _ in range(30):
            work = jnp.tanh(work @ work)
        first = round_trip(x + (lax.psum(work, "ep")[0, 0] > 1e9), ids)
        return first, round_trip(late(first, steps[0] + (first[0, 0] > 1e9)), ids), other.num_rows

    program, (x, ids) = harness.Program(mixed), operands(4)
    work = np.ones((4 * 64, 64), np.float32)
    for steps in np.int32([[0, 0, 1, 1], [1, 1, 0, 0]]) * np.int32(3e7):
        assert "is 99" in error_of_all(lambda s=steps: program(x, ids, ids * 0 + 99, s, work))
        harness.assert_same_bits(program(x, ids, ids, 0 * steps, work)[0], expected(x, ids, 4))


def test_an_error_of_the_xla_back_end_leaves_the_native_verbs_of_its_program_in_step():
    in_a_job(fail_in_the_other_back_end)


def run_unlike_programs():
    def longer(x, ids):
        return round_trip(round_trip(x, ids), ids)

    x, ids = operands(4)
    with pytest.raises(Exception, match=r"ranks disagree: the programs of .* make different calls"):
        harness.run(longer if jax.process_index() else round_trip, x, ids)
    harness.assert_same_bits(harness.run(round_trip, x, ids), expected(x, ids, 4))


def test_programs_with_different_calls_are_an_error_for_all_and_the_next_call_works():
    in_a_job(run_unlike_programs)


def lower_on_threads():
    together = threading.Barrier(4)

    def lower(num_experts):
        program = harness.Program(
            lambda i: harness.route(i, num_experts=num_experts, backend="auto")
        )
        traced = program.jitted.trace(*program.put(operands(4)[1]))
        together.wait()
        return traced.lower().as_text()

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert all("@moeway_route" in text for text in pool.map(lower, (4, 8, 12, 16)))


def test_threads_may_lower_verbs_at_the_same_time():
    in_a_job(lower_on_threads)
