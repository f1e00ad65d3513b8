"""Two hosts of two GPUs. Connecting them is slow, so all the checks share one job."""

import collections
import contextlib
import dataclasses
import functools
import logging
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from xla_backend import stand_in

import moeway
import multi_gpu
from moeway import mori, rocm
from moeway._backends import xla
from moeway._backends.gpu import topology
from support import WHOLE, harness, inputs, launch, model, reference, shared_job
from support.inputs import changed

#: GPUs 0 and 1 are on one host. The order shows that a rank's host is not taken from its number.
MIXED = (2, 0, 1, 3)
HOST_OF_RANK = np.array(MIXED) // 2


def mesh_of(*numbers, **sizes):
    devices = np.array(jax.devices())[list(numbers)]
    return Mesh(devices.reshape(*sizes.values() or [-1]), tuple(sizes) or "ep")


@contextlib.contextmanager
def ragged():
    """Takes the path of real GPUs, whose ragged exchange has a stand-in on the emulator."""
    stand_in.install_primitive()
    real = xla.for_platform
    with mock.patch.object(
        xla, "for_platform", lambda *a: functools.partial(real(*a), ragged=True)
    ):
        yield


def native_calls(program, *operands):
    text = program.jitted.lower(*program.put(*operands)).as_text()
    return set(re.findall(r"@moeway_(?:rocm|emulated)_(route|dispatch|combine|dot)\b", text))


def error_of(program, *operands):
    """The error of a launch, which every device of this process must have."""
    try:
        shards = program.jitted(*program.put(*operands)).addressable_shards
    except (RuntimeError, ValueError) as error:
        return str(error)
    messages = set()
    for shard in shards:
        with pytest.raises((RuntimeError, ValueError)) as caught:
            shard.data.block_until_ready()
        messages.add(str(caught.value))
    (message,) = messages
    return message


def a_failure_to_connect_one_host_reaches_the_other_and_can_be_mended():
    for size, cause in [
        ("1T", r"GPU 2 of the job: GPU 0 of its host: .*no room"),
        ("9M", r"heap_size is 8388608 on GPU 0 of the job, but 9437184 on GPU 2"),
    ]:
        moeway.configure(heap_size=size if launch.index() == 1 else "8M")
        with pytest.raises(RuntimeError, match=cause):
            rocm.connect()
    moeway.configure(heap_size="8M")
    rocm.connect()


def groups_within_hosts_train_with_the_kernels_alone():
    mesh, tokens = mesh_of(3, 0, 2, 1, ep=2, dp=2), P(("dp", "ep"))
    specs = {"in_specs": (tokens, tokens, tokens, P("ep")), "out_specs": tokens}
    program, operands = harness.Program(model.layer, mesh, **specs), model.operands(0, 2, 2)
    assert native_calls(program, *operands) == {"route", "dispatch", "combine"}
    step = jax.jit(model.with_gradients(program.mapped)).lower(*program.put(*operands)).compile()
    musters = re.findall(r'target="moeway_[a-z]+_verdict"', step.as_text())
    assert len(musters) == 1, "the verbs of a program share one muster"
    got = step(*program.put(*operands))
    model.assert_close(harness.fetch(got), jax.jit(model.with_gradients(model.dense))(*operands))


def check_verbs_across_hosts():
    x, ids, weights, _ = model.operands(1, 4, hidden=40)
    plan = reference.route(ids, 4, num_experts=8)
    rows = inputs.normal(np.random.default_rng(2), (4 * plan.capacity, 40))

    def verbs(x, ids, weights, rows):
        routing = harness.route(ids, num_experts=8, rounding="twice")
        out, pull_back = jax.vjp(lambda r, w: moeway.combine(r, routing, w), rows, weights)
        return routing, moeway.dispatch((x, ids), routing, wire="fp8"), out, *pull_back(x)

    program = harness.Program(verbs, mesh_of(*MIXED))
    assert native_calls(program, x, ids, weights, rows) == {"dispatch", "combine", "dot"}
    routing, (small, their_ids), out, to_rows, to_weights = program(x, ids, weights, rows)
    harness.assert_routing(routing, plan)
    harness.assert_same_bits(their_ids, reference.dispatch(ids, plan))
    np.testing.assert_array_equal(to_rows, reference.dispatch(x, plan, weights))
    # A GPU's division may round a value on the edge between two codes the other way.
    differs = small != reference.dispatch(x, plan, wire="fp8")
    assert differs.mean() <= 0.01 * multi_gpu.wants_real_gpus()
    model.assert_close(to_weights, reference.dot(x, rows, plan).astype(np.float32))
    slot_hosts = HOST_OF_RANK[plan.rows // plan.capacity]
    parts = [
        dataclasses.replace(plan, rows=np.where(slot_hosts == h, plan.rows, -1)) for h in (0, 1)
    ]
    np.testing.assert_array_equal(out, sum(reference.combine(rows, it, weights) for it in parts))


def verbs_across_hosts_match_the_reference_in_dense_collectives():
    check_verbs_across_hosts()


def verbs_across_hosts_match_the_reference_in_ragged_collectives():
    with ragged():
        check_verbs_across_hosts()


def a_token_crosses_once_each_way_in_its_small_form():
    x, ids, weights, _ = model.operands(3, 4, tokens=16, top_k=4, hidden=128)
    sent, exchange = collections.Counter(), jax.lax.ragged_all_to_all

    def count(row_bytes, rank, sizes):
        away = HOST_OF_RANK[rank] != HOST_OF_RANK
        sent[int(rank)] += row_bytes * int(np.reshape(sizes, (4, -1))[away].sum())

    def counted(operand, output, **tables):
        note = functools.partial(count, operand[0].size * operand.dtype.itemsize)
        jax.debug.callback(note, jax.lax.axis_index("ep"), tables["send_sizes"])
        return exchange(operand, output, **tables)

    def round_trip(x, ids, weights):
        routing = harness.route(ids, num_experts=8, rounding="twice")
        return moeway.combine(moeway.dispatch(x, routing, wire="fp8"), routing, weights)

    with ragged(), mock.patch.object(jax.lax, "ragged_all_to_all", counted):
        harness.run(round_trip, x, ids, weights, on=mesh_of(*MIXED))
    jax.effects_barrier()
    is_away = (ids >= 0) & (HOST_OF_RANK[ids // 2] != HOST_OF_RANK.repeat(16)[:, None])
    num_tokens, total = is_away.any(1).sum(), sum(harness.all_gather(sent.total()))
    assert num_tokens < is_away.sum() and total == num_tokens * ((128 + 4) + 128 * 4)


def count_rows(ids, **options):
    routing = harness.route(ids, num_experts=jax.lax.axis_size("ep"), capacity=2, **options)
    return moeway.combine(moeway.dispatch(jnp.ones(2), routing), routing)


IN_PAIRS, IN_FOURS = (np.arange(8, dtype=np.int32)[:, None] % n for n in (2, 4))


@functools.cache
def in_pairs():
    return harness.Program(count_rows, harness.mesh(dp=2, ep=2))


def a_fault_in_one_hosts_group_is_raised_on_all_gpus_and_then_calls_work():
    for blocking, bad, cause in [
        (False, changed(IN_PAIRS, 7, 9), "rank 1 of expert group 1: expert_ids[1, 0] is 9"),
        (True, changed(IN_PAIRS, 1, 0), "rank 0 of expert group 0 needs 3 rows"),
    ]:
        rocm.set_blocking(blocking)
        assert f"moeway.route: {cause}" in error_of(in_pairs(), bad)
        assert (in_pairs()(IN_PAIRS) == 1).all()
    rocm.set_blocking(False)
    rocm.check()


def a_fault_across_hosts_is_raised_on_all_gpus_and_then_calls_work():
    program = harness.Program(count_rows)
    assert "moeway.route: rank 3 needs 3 rows" in error_of(program, changed(IN_FOURS, 0, 3))
    assert (program(IN_FOURS) == 1).all()


def a_flagged_fault_reaches_the_other_host():
    def is_ok(ids):
        return harness.route(ids, num_experts=2, on_error="flag").ok

    program = harness.Program(is_ok, harness.mesh(dp=2, ep=2))
    assert not program(changed(IN_PAIRS, 7, 9)).any() and program(IN_PAIRS).all()


def a_fault_that_one_host_has_pending_is_raised_on_all_gpus():
    if launch.index() == 1:
        alone = harness.Program(count_rows, mesh_of(2, 3))
        assert np.isnan(alone.jitted(*alone.put(changed(IN_PAIRS[:4], 0, 77)))).all()
    cause = r"rank 0: expert_ids\[0, 0\] is 77.*the GPU that is now rank \d of expert group 1"
    assert re.search(cause, error_of(in_pairs(), IN_PAIRS))
    assert (in_pairs()(IN_PAIRS) == 1).all()
    rocm.check()


def a_program_for_other_hosts_is_refused():
    def moved(lowered_for, run_on):
        program = harness.Program(count_rows, lowered_for)
        ids = jax.ShapeDtypeStruct(
            (2 * run_on.size, 1),
            np.int32,
            sharding=jax.NamedSharding(lowered_for, program.in_specs),
        )
        exported = jax.export.export(program.jitted, disabled_checks=moeway.export_checks())(ids)
        program = harness.Program(count_rows, run_on)
        program.jitted = jax.jit(exported.call)
        return error_of(program, IN_PAIRS[: 2 * run_on.size])

    assert "lowered for the GPUs of one host" in moved(mesh_of(0, 1), mesh_of(0, 2))
    cause = "rank 0 of expert group 0 and rank 1 of expert group 0 share a host, and here they do"
    assert cause in moved(harness.mesh(dp=2, ep=2), mesh_of(0, 2, 1, 3, dp=2, ep=2))


def a_mesh_of_unknown_devices_takes_xlas_collectives():
    def lower(backend):
        layer = functools.partial(count_rows, backend=backend)
        mapped = jax.shard_map(
            layer, mesh=harness.mesh().abstract_mesh, in_specs=P("ep"), out_specs=P("ep")
        )
        return jax.jit(mapped).lower(harness.put(IN_FOURS, harness.mesh())).as_text()

    with mock.patch.object(logging.getLogger("moeway"), "warning") as warning:
        assert "_dispatch" not in lower("auto")
    assert warning.call_count == 1 and "jax.set_mesh" in warning.call_args.args[1]
    with pytest.raises(ValueError, match=r"several hosts.*jax.set_mesh"):
        lower("native")
    with jax.set_mesh(harness.mesh()):
        assert "_dispatch" in lower("native")


def the_drop_in_points_to_the_verbs():
    with pytest.raises(RuntimeError, match=r"is on another host.*use moeway\.route"):
        mori.jax.shmem_init_attr(launch.index(), 2)


CHECKS = [
    # This comes first, because it leaves the hosts connected for the others.
    a_failure_to_connect_one_host_reaches_the_other_and_can_be_mended,
    groups_within_hosts_train_with_the_kernels_alone,
    *[verbs_across_hosts_match_the_reference_in_dense_collectives] * WHOLE,
    verbs_across_hosts_match_the_reference_in_ragged_collectives,
    a_token_crosses_once_each_way_in_its_small_form,
    a_fault_in_one_hosts_group_is_raised_on_all_gpus_and_then_calls_work,
    a_fault_across_hosts_is_raised_on_all_gpus_and_then_calls_work,
    a_flagged_fault_reaches_the_other_host,
    a_fault_that_one_host_has_pending_is_raised_on_all_gpus,
    a_program_for_other_hosts_is_refused,
    a_mesh_of_unknown_devices_takes_xlas_collectives,
    the_drop_in_points_to_the_verbs,
]


@pytest.fixture(scope="module")
def job():
    return shared_job.run(CHECKS, **multi_gpu.two_hosts())


@pytest.mark.parametrize("check", CHECKS)
def test_on_two_hosts(job, check):
    job.assert_passed(check)


@pytest.mark.parametrize(
    ("hosts", "reason"),
    [
        ([[0, 0, 0, 1]], "1 GPUs on one host and 3 on another"),
        ([[0, 0, 1, 1], [0, 1, 0, 1]], "split over hosts in different ways"),
    ],
)
def test_a_mesh_that_lies_unevenly_on_its_hosts_is_not_served(hosts, reason):
    assert reason in topology.of_hosts(np.array(hosts))
