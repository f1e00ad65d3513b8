"""Mistakes that shapes and options show at trace time, and the limits."""

import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractMesh, AxisType
from jax.sharding import PartitionSpec as P

import moeway
from moeway import _capacity

pytestmark = pytest.mark.once


def trace(fn, num_ranks=4):
    """Traces one rank's function, which makes its own operands, so nothing is allocated."""
    mesh = AbstractMesh((num_ranks,), ("ep",))
    return jax.eval_shape(jax.shard_map(fn, mesh=mesh, in_specs=(), out_specs=P("ep")))


def route(shape=(3, 2), dtype=jnp.int32, **options):
    options = {"num_experts": 8, "axis_name": "ep", **options}
    return moeway.route(jnp.zeros(shape, dtype), **options)


def dispatch(x, weights=None, **options):
    return moeway.dispatch(x, route(capacity=10), weights, **options)


def combine(rows, weights=None, **options):
    return moeway.combine(rows, route(capacity=10), weights, **options)


ones = jnp.ones
WRONG_TYPES = {
    "expert_ids must be integers, not float32": lambda: route(dtype=jnp.float32),
    "expert_ids must be integers, not bool": lambda: route(dtype=bool),
    "expert_ids must be an array, not list": lambda: moeway.route(
        [[0]], num_experts=4, axis_name="ep"
    ),
    "num_experts must be a static integer, not 8.0": lambda: route(num_experts=8.0),
    "capacity must be a static integer, not True": lambda: route(capacity=True),
    "capacity must be a static integer, not .*int32": lambda: route(
        capacity=jax.lax.axis_index("ep")
    ),
    "routing must come from moeway.route": lambda: moeway.dispatch(ones(3), ones(3)),
    r"x\['b'\] must be an array, not str": lambda: dispatch({"a": ones(3), "b": "text"}),
    "with weights, x must be float16, .* not int32": lambda: dispatch(
        ones(3, jnp.int32), ones((3, 2))
    ),
    "rows must be float16, .* not int32": lambda: combine(ones(10, jnp.int32)),
    "rows must be float16, .* not float8_e4m3fn": lambda: combine(ones(10, jnp.float8_e4m3fn)),
    "rows must be an array, not tuple": lambda: combine((ones(10), ones(10))),
    "weights must be real numbers": lambda: combine(ones(10), ones((3, 2), jnp.complex64)),
    "capacity_factor must be a static number, not '1'": lambda: route(capacity_factor="1"),
    "spares must be a static integer, not 1.5": lambda: route(spares=1.5),
    "placement must be integers, not float32": lambda: route(placement=ones((4, 2))),
    "priority must be real numbers": lambda: route(
        on_overflow="trim", priority=ones((3, 2), jnp.complex64)
    ),
}
WRONG_VALUES = {
    "expert_ids holds values that int32 cannot": lambda: moeway.route(
        np.int64([[2**32]]), num_experts=4, axis_name="ep"
    ),
    r"must have shape \[tokens, top_k\], not \(3,\)": lambda: route((3,)),
    "4 ranks do not divide num_experts=6; pass spares or a placement.* pad it to 8": lambda: route(
        num_experts=6
    ),
    "num_experts must be at least 1, not 0": lambda: route(num_experts=0),
    "capacity must be at least 0, not -1": lambda: route(capacity=-1),
    "alignment must be at least 1, not 0": lambda: route(alignment=0),
    "capacity=10 must be a multiple of alignment=4": lambda: route(capacity=10, alignment=4),
    'alignment must be 1 with layout="rank"': lambda: route(layout="rank", alignment=2),
    "layout must be one of .* not 'token'": lambda: route(layout="token"),
    "on_overflow must be one of .* not None": lambda: route(on_overflow=None),
    "backend must be one of .* not 'nccl'": lambda: route(backend="nccl"),
    "wire must be one of .* not 'int8'": lambda: dispatch(ones(3), wire="int8"),
    r"'dp' is not an axis of the enclosing .* it has \('ep',\)": lambda: route(axis_name="dp"),
    r"one or more distinct axes, not \(\)": lambda: route(axis_name=()),
    r"one or more distinct axes, not \('ep', 'ep'\)": lambda: route(axis_name=("ep", "ep")),
    r"x\[1\] has shape \(4, 2\), but the number of tokens is 3": lambda: dispatch(
        [ones(3), ones((4, 2))]
    ),
    r"x has shape \(\), but": lambda: dispatch(ones(())),
    r"rows has shape \(3, 2\), but the capacity is 10": lambda: combine(ones((3, 2))),
    r"weights has shape \(3, 1\), but expert_ids had \(3, 2\)": lambda: combine(
        ones(10), ones((3, 1))
    ),
    r"weights has shape \(3,\)": lambda: dispatch(ones(3), ones(3)),
    'no weights with layout="rank"': lambda: moeway.combine(
        ones(12), route(layout="rank"), ones((3, 2))
    ),
    "capacity_factor must be positive and finite, not 0": lambda: route(capacity_factor=0),
    "capacity_factor must be positive and finite, not -1.5": lambda: route(capacity_factor=-1.5),
    "capacity_factor must be positive and finite, not nan": lambda: route(capacity_factor=np.nan),
    "pass capacity or capacity_factor, not both": lambda: route(capacity=4, capacity_factor=1),
    "spares must be at least 0, not -1": lambda: route(spares=-1),
    "pass spares or a placement, not both": lambda: route(spares=1, placement=[[0]] * 4),
    "takes neither spares nor a placement": lambda: route(spares=1, layout="rank"),
    r"placement has shape \(2, 4\), not \[4 ranks": lambda: route(placement=ones((2, 4), int)),
    r"placement has shape \(4,\)": lambda: route(placement=[0, 1, 2, 3]),
    r"placement has shape \(4, 0\)": lambda: route(placement=[[]] * 4),
    "rows of placement differ in length": lambda: route(placement=[[0], [1], [2], [3, 4]]),
    r"placement\[3, 0\] is 8, but it must be -1": lambda: route(placement=[[0], [1], [2], [8]]),
    'priority orders .* pass on_overflow="trim"': lambda: route(priority=ones((3, 2))),
    r"priority has shape \(3,\)": lambda: route(on_overflow="trim", priority=ones(3)),
    "only moeway.moe takes it": lambda: route(on_overflow="repeat"),
    "on_error must be one of .* not 'ignore'": lambda: route(on_error="ignore"),
    r"params\[0\] has shape \(8,\), but the number of local experts is 2": lambda: (
        moeway.fetch_experts([ones(8)], route(spares=1))
    ),
    "each rank holds its parameters already": lambda: moeway.fetch_experts(
        ones(1), route(placement=[[0]] * 4)
    ),
    "fetch_experts needs groups": lambda: moeway.fetch_experts(ones(2), route(layout="rank")),
    "top_k is 257, over moeway's limit of 256": lambda: route((3, 257)),
    "num_experts is 65540, over moeway's limit of 65536": lambda: route(num_experts=65540),
    "capacity is 2147483648, over moeway's limit": lambda: route(capacity=2**31),
    r"ranks \* tokens \* top_k is 2147483648, over": lambda: route((2**26, 8)),
    "bytes of the buffer for x is .* over moeway's limit": lambda: dispatch(
        ones((3, 2**18, 2**18))
    ),
}


@pytest.mark.parametrize("message", WRONG_TYPES)
def test_a_wrong_type_is_refused(message):
    with pytest.raises(TypeError, match=message):
        trace(WRONG_TYPES[message])


@pytest.mark.parametrize("message", WRONG_VALUES)
def test_a_wrong_value_is_refused(message):
    with pytest.raises(ValueError, match=message):
        trace(WRONG_VALUES[message])


def test_the_limits_themselves_are_accepted_and_one_more_device_is_not():
    routing = trace(lambda: route((8, 256), num_experts=65536), num_ranks=4096)
    assert routing.capacity == 4096 * 8 * 16
    assert trace(lambda: route(capacity=np.int64(2**31 - 1)), num_ranks=1).capacity == 2**31 - 1
    with pytest.raises(
        ValueError, match="devices in the mesh is 4097, over moeway's limit of 4096"
    ):
        trace(lambda: route(num_experts=4097), num_ranks=4097)


@pytest.mark.parametrize(
    ("options", "capacity"),
    [
        ({"capacity_factor": 1.1}, 55),
        ({"capacity_factor": np.float32(1.1)}, 55),
        ({"capacity_factor": 0.01}, 1),
        ({"capacity_factor": 2, "alignment": 8}, 112),
        ({"spares": 2}, 50),
        ({"spares": 1}, 80),
        ({"placement": [[0, 1, 2]] * 4}, 120),
    ],
)
def test_the_capacity_follows_from_the_options(options, capacity):
    assert trace(lambda: route((10, 5), **options)).capacity == capacity


def test_a_default_buffer_over_a_gibibyte_warns_once():
    def send(width, **options):
        trace(lambda: moeway.dispatch(ones((1024, width)), route((1024, 2), **options)))

    _capacity._warnings_given.cache_clear()
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        send(2**15), send(2**20, spares=2), send(2**20, capacity=8192)
        assert not seen
        send(2**15 + 1), send(2**20)
    (message,) = (str(warning.message) for warning in seen)
    assert re.search(r"1\.0 GiB.*spares=2.*repeat.*capacity_factor.*placement.*trim", message)


def test_the_verbs_need_a_shard_map():
    with pytest.raises(ValueError, match=r"jax\.shard_map: there is none"):
        route()
    with pytest.raises(ValueError, match=r"jax\.shard_map: there is none"):
        jax.vmap(lambda _: route(), axis_name="ep")(jnp.zeros(4))


@pytest.mark.parametrize(
    ("num_ranks", "spec", "message"),
    [(2, P("ep"), "is for 4 ranks, but there are 2"), (4, P(), "the spec that it came out with")],
)
def test_a_routing_must_return_to_the_same_mesh_and_spec(num_ranks, spec, message):
    mapped = jax.shard_map(
        lambda routing: moeway.dispatch(ones(len(routing.kept)), routing),
        mesh=AbstractMesh((num_ranks,), ("ep",), (AxisType.Auto,)),
        in_specs=spec,
        out_specs=P("ep"),
    )
    routing = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), trace(route))
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(mapped, routing)
