"""Runs one rank's function under `shard_map` on global NumPy arrays, in one process or several.

    def layer(x, ids):
        routing = harness.route(ids, num_experts=8)
        return moeway.combine(moeway.dispatch(x, routing), routing)

    out = harness.run(layer, x, ids)

With several processes, each passes the same whole arrays and gets the whole results.
"""

import itertools
import math
import os
import pickle
import re

import jax
import ml_dtypes
import numpy as np
import pytest
from jax._src import distributed
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import moeway
from support import reference

#: The `backend=` of every call through `route`.
BACKEND = os.environ.get("MOEWAY_TEST_BACKEND", "native")
#: Whether this is not a rerun, where calls are slower and tests repeat them less often.
IS_FIRST_RUN = "MOEWAY_TEST_BACKEND" not in os.environ
#: Whether the native back end is a GPU's, or its emulator's.
ON_GPU = bool(os.environ.get("MOEWAY_TEST_GPU"))
#: Whether sums have the bits of the reference. Other back ends and hosts add in other orders.
EXACT = BACKEND == "native" and not os.environ.get("MOEWAY_TEST_INEXACT")

_FETCH_TIMEOUT_MS = 120_000
_fetches = itertools.count()


def num_ranks():
    """The ranks of the default mesh: every device of several processes, or up to four of one."""
    return jax.device_count() if jax.process_count() > 1 else min(4, jax.device_count())


def mesh(axis_types=None, **sizes):
    """A mesh such as `mesh(dp=2, ep=3)` of the first devices; by default, `ep=num_ranks()`."""
    sizes = sizes or {"ep": num_ranks()}
    devices = np.array(jax.devices()[: math.prod(sizes.values())])
    return Mesh(devices.reshape(*sizes.values()), tuple(sizes), axis_types=axis_types)


def route(ids, **options):
    """`moeway.route` on the axis "ep", with the back end under test."""
    return moeway.route(ids, **{"axis_name": "ep", "backend": BACKEND, **options})


def put(tree, mesh, specs=None):
    """Makes global arrays. `specs` is a prefix of `tree`; by default all axes split the first."""

    def put_leaf(spec, x):
        if isinstance(x, jax.Array):
            return x
        return jax.make_array_from_callback(x.shape, NamedSharding(mesh, spec), lambda at: x[at])

    specs = P(mesh.axis_names) if specs is None else specs
    return jax.tree.map(
        lambda spec, sub: jax.tree.map(lambda x: put_leaf(spec, x), sub), specs, tree
    )


def fetch(tree):
    """Makes whole NumPy arrays. Processes swap shards through the coordinator, with no compile."""
    leaves, structure = jax.tree.flatten(jax.block_until_ready(tree))
    if jax.process_count() == 1:
        return structure.unflatten(map(np.asarray, leaves))
    mine = [[(s.index, np.asarray(s.data)) for s in x.addressable_shards] for x in leaves]
    whole = [np.zeros(x.shape, x.dtype) for x in leaves]
    for theirs in all_gather(mine):
        for out, shards in zip(whole, theirs, strict=True):
            for index, data in shards:
                out[index] = data
    return structure.unflatten(whole)


def all_gather(value):
    """The `value` of every process, in order. It serves as a barrier too."""
    if jax.process_count() == 1:
        return [value]
    client, key = distributed.global_state.client, f"harness/{next(_fetches)}"
    client.key_value_set_bytes(f"{key}/{jax.process_index()}", pickle.dumps(value))
    return [
        pickle.loads(client.blocking_key_value_get_bytes(f"{key}/{idx}", _FETCH_TIMEOUT_MS))
        for idx in range(jax.process_count())
    ]


class Program:
    """A rank's function under `jit` and `shard_map`. A call takes and returns NumPy arrays."""

    def __init__(self, fn, on=None, *, in_specs=None, out_specs=None, **options):
        self.mesh = mesh() if on is None else on
        self.in_specs = P(self.mesh.axis_names) if in_specs is None else in_specs
        out_specs = P(self.mesh.axis_names) if out_specs is None else out_specs
        self.mapped = jax.shard_map(
            fn, mesh=self.mesh, in_specs=self.in_specs, out_specs=out_specs, **options
        )
        self.jitted = jax.jit(self.mapped)

    def put(self, *args):
        """The arguments as global arrays, for `mapped` or `jitted`."""
        return put(args, self.mesh, self.in_specs)

    def __call__(self, *args):
        return fetch(self.jitted(*self.put(*args)))


def run(fn, *args, **options):
    """Compiles `Program(fn, **options)` and calls it once."""
    return Program(fn, **options)(*args)


def assert_same_bits(got, want, what=""):
    """The arrays have one dtype, one shape and the same bytes."""
    assert (got.dtype, got.shape) == (want.dtype, want.shape), what
    as_bytes = [np.ascontiguousarray(x).view(np.uint8) for x in (got, want)]
    np.testing.assert_array_equal(*as_bytes, err_msg=f"{what} {got.dtype}")


def assert_sums(got, want, what="", *, wire=None):
    """`got` is the reference's `want`: exactly if `EXACT`, and otherwise within rounding. Between
    hosts, the partial sums of a combine are rounded to its `wire` too."""
    assert (got.dtype, got.shape) == (want.dtype, want.shape), what
    exact = EXACT and want.dtype != np.float64
    tolerance = 0 if exact else 4 * float(ml_dtypes.finfo(want.dtype).eps)
    if wire and BACKEND == "native" and not EXACT:
        tolerance += float(ml_dtypes.finfo(reference.WIRES[wire][0]).eps) / 2
    got, want = got.astype(np.float64), want.astype(np.float64)
    largest = np.abs(want[np.isfinite(want)]).max(initial=0)
    np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * largest, err_msg=what)


def assert_routing(routing, plan, fields=reference.FIELDS):
    """A fetched `Routing` is the reference's plan."""
    assert routing.capacity == plan.capacity
    for field in fields:
        got, want = getattr(routing, field), getattr(plan, field)
        np.testing.assert_array_equal(got, want, err_msg=field, strict=True)


def error_of(call, kinds=Exception):
    """The message of the error that `call()` raises, at once or when its result is awaited."""
    with pytest.raises(kinds) as caught:
        jax.block_until_ready(call())
    return str(caught.value)


def assert_fails(pattern, bad_call, good_call):
    """`bad_call()` raises a matching runtime error; on a GPU, the next call may raise it."""
    try:
        bad_call()
        if ON_GPU:
            good_call()
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        assert re.search(pattern, str(error), re.DOTALL), f"{pattern!r} is not in: {error}"
    else:
        raise AssertionError(f"no error matching {pattern!r} was raised")
