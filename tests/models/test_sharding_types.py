"""Whatever sharding types and transformations `shard_map` takes, the verbs and `moe` take and keep.

Each case is also traced with JAX's own collectives in moeway's place. That control says whether
this JAX takes the case at all, and which types the result and the gradients must have.
"""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import moeway
from support import WHOLE, harness
from support.moe import NUM_EXPERTS, dense, experts, operands

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
#: The types of the axes "stage", "dp" and "ep".
MESHES = {"auto": (AUTO,) * 3, "explicit": (EXPLICIT,) * 3, "mixed": (EXPLICIT, AUTO, EXPLICIT)}
#: The specs of the parameters and of `x`. The ids and the weights are split like `x`.
SPECS = {
    "split": (P("ep"), P(("dp", "ep"))),
    "replicated": (P("ep"), P()),
    "reduced-w": (P("ep", reduced={"dp"}), P(("dp", "ep"))),
    "reduced-x": (P("ep", reduced={"dp"}), P("ep", reduced={"dp"})),
    "unreduced-x": (P("ep"), P("ep", unreduced={"dp"})),
}
#: What surrounds the layer, besides a jit:
#:
#: - "vmap" is a vmap over all operands, whose batch is not split.
#: - "stages" is the same with the batch split over "stage".
#: - "shared" is like "stages", but only `x` has a batch.
#: - "spmd" is like "stages", and names that axis as the vmap's `spmd_axis_name`.
#: - "nested" is another shard_map, over "stage".
#: - "partial" is nothing, but the layer's shard_map makes only "ep" manual.
#: - "unchecked", alone or as a suffix, passes `check_vma=False`.
AROUNDS = ["jit", "unchecked", "vmap", "stages", "shared", "spmd", "nested", "partial"]
AROUNDS += ["nested-unchecked", "spmd-unchecked"]
EVERYTHING = {"chunks": 2, "spares": 1, "on_overflow": "repeat", "capacity": 3}
QUICK = ["verbs-explicit-split-stages"]
LONG = [
    "verbs-auto-replicated-jit",
    "verbs-auto-split-spmd",
    "verbs-auto-split-spmd-unchecked",
    "verbs-auto-split-nested",
    "verbs-explicit-split-shared",
    "verbs-explicit-split-partial",
    "verbs-explicit-reduced-w-jit",
    "verbs-mixed-split-nested-unchecked",
    "moe-auto-split-spmd-unchecked",
    "moe-explicit-split-stages",
    "moe-explicit-replicated-nested",
    "moe-explicit-reduced-w-unchecked",
    "moe-explicit-reduced-x-jit",
    "moe-explicit-unreduced-x-jit",
    "moe-mixed-replicated-vmap",
    "everything-explicit-split-stages",
]


def untagged(spec):
    """The spec without its tags, which are its reduced and its unreduced axes."""
    return P(*getattr(spec, "partitions", spec))


def with_first_axis(names, spec):
    return spec.update(partitions=(names, *untagged(spec)))


def put(x, mesh, spec):
    """A global array of any type. An unreduced one has unequal terms."""
    if not spec.unreduced:
        return jax.device_put(x, NamedSharding(mesh, spec))
    (axis,) = spec.unreduced
    terms = put(np.stack([3 * x, -2 * x]), mesh, with_first_axis(axis, untagged(spec)))
    tag = jax.shard_map(lambda x: jax.lax.pcast(x[0], axis, to="unreduced"), out_specs=spec)
    return jax.jit(tag)(terms)


def plain(x):
    """The same value, neither reduced nor unreduced."""
    spec = jax.typeof(x).sharding.spec
    return jax.sharding.reshard(x, untagged(spec)) if spec.reduced or spec.unreduced else x


def types_of(tree):
    return [str(jax.typeof(x)) for x in jax.tree.leaves(tree)]


def lowered(fn, arguments):
    """A program that gives the results without their tags, and the types that they had."""

    def untagging(*arguments):
        results = fn(*arguments)
        types.extend(types_of(results))
        return jax.tree.map(plain, results)

    types = []
    return jax.jit(untagging).lower(*arguments), types


def is_close(program, arguments, want):
    got = jax.device_get(program.compile()(*arguments))
    return jax.tree.all(jax.tree.map(functools.partial(np.allclose, atol=1e-4), got, want))


def assert_like_control(fn, control, arguments, gradients, out):
    """Asserts that `fn` has the types of `control`, these `gradients` and the result `out`.

    Where JAX cannot differentiate the control, or does it wrongly, only the result is checked. The
    return value says whether the gradients were checked too.
    """
    for transform, want in (with_gradients, (gradients, out)), (lambda fn: fn, out):
        try:
            by_jax, wanted_types = lowered(transform(control), arguments)
        except Exception as error:
            refusal = str(error)
            continue
        program, types = lowered(transform(fn), arguments)
        assert types == wanted_types
        if is_close(program, arguments, want):
            return transform is with_gradients
        assert not is_close(by_jax, arguments, want)
        refusal = "its values are wrong"
    pytest.skip(f"this JAX fails with its own collectives: {refusal[:100]}")


def by_collectives(w, x, ids, weights):
    # Under some of the transformations, JAX cannot transpose an all_gather or take a reduced `w`.
    w += jnp.zeros_like(x, shape=w.shape)
    w = jax.lax.all_to_all(jnp.concatenate([w, w]), "ep", 0, 0, tiled=True)
    gates = ((ids[..., None] == jnp.arange(NUM_EXPERTS)) * (weights * (ids >= 0))[..., None]).sum(1)
    return (jnp.tanh(jnp.einsum("th,eho->teo", x, w)) * gates[..., None]).sum(1)


def by_verbs(w, x, ids, weights):
    routing = harness.route(ids, num_experts=NUM_EXPERTS, spares=2)
    w, rows = moeway.fetch_experts(w, routing), moeway.dispatch(x, routing)
    return moeway.combine(experts(w, rows, routing.group_sizes), routing, weights)


def in_shard_map(fn, specs, around, check_vma):
    """One rank's function as a layer on global arrays."""
    w_spec, x_spec = specs
    names = {"partial": {"ep"}, "nested": {"dp", "ep"}}.get(around, set())
    if around == "partial" and x_spec == P(("dp", "ep")):
        x_spec = P("ep")
    slot_spec = untagged(x_spec)

    def on_rank(w, x, *slots):
        if x_spec.unreduced:
            x = jax.lax.psum(x, "dp")
        if x_spec.reduced:
            w, x = jax.lax.pcast((w, x), "dp", to="varying")
        out = fn(w, x, *slots)
        out = jax.lax.pmean(out, "dp") if x_spec.reduced else out
        return jax.lax.pmean(out, "ep") if x_spec == P() else out

    in_specs = w_spec, x_spec, slot_spec, slot_spec
    options = {"axis_names": names, "check_vma": check_vma}
    return jax.shard_map(on_rank, in_specs=in_specs, out_specs=slot_spec, **options)


def as_moe(options, specs, check_vma):
    options = {"token_spec": untagged(specs[1]), "check_vma": check_vma, **options}
    return functools.partial(
        moeway.moe, experts, axis_name="ep", backend=harness.BACKEND, **options
    )


def with_type_of_x(layer):
    def typed(w, x, *slots):
        spec = jax.typeof(x).sharding.spec
        return jax.sharding.reshard(
            layer(w, x, *slots), untagged(spec).update(reduced=spec.reduced)
        )

    return typed


def batch_axes(around):
    has_batch = around in ("vmap", "stages", "spmd", "nested")
    return (None, 0, None, None) if around == "shared" else (0 if has_batch else None,) * 4


def transformed(layer, around, check_vma):
    if around == "nested":

        def one_stage(*arguments):
            return layer(*(x[0] for x in arguments))[None]

        specs = {"in_specs": P("stage"), "out_specs": P("stage"), "check_vma": check_vma}
        return jax.shard_map(one_stage, axis_names={"stage"}, **specs)
    if 0 not in batch_axes(around):
        return layer
    return jax.vmap(layer, batch_axes(around), spmd_axis_name="stage" if around == "spmd" else None)


def with_gradients(layer):
    def loss(w, x, ids, weights):
        out = layer(w, x, ids, weights)
        return (plain(out) ** 2).sum(), out

    return jax.grad(loss, (0, 1, 3), has_aux=True)


@functools.cache
def operands_and_results(axes, num_items):
    def stacked(x):
        return np.stack([np.roll(x, idx, 0) for idx in range(num_items)])

    given = [x if axis is None else stacked(x) for x, axis in zip(operands(8), axes, strict=True)]
    layer = jax.vmap(dense, axes) if 0 in axes else dense
    return given, jax.device_get(jax.jit(with_gradients(layer))(*given))


def layer_cases():
    """Every combination with MOEWAY_TEST_FULL=1, which takes minutes, and otherwise a selection."""
    for case in itertools.product(["verbs", "moe", "everything"], MESHES, SPECS, AROUNDS):
        api, mesh, specs, around = case
        if ("reduced" in specs and mesh != "explicit") or (around == "partial" and api != "verbs"):
            continue
        # Rounds are a while_loop, in which JAX loses track of what varies along an spmd_axis_name.
        if (api, mesh, around) == ("everything", "auto", "spmd"):
            continue
        name = "-".join(case)
        if WHOLE or name in QUICK + LONG:
            yield pytest.param(*case, marks=[] if name in QUICK else [pytest.mark.long])


@pytest.mark.parametrize(("api", "axis_types", "specs", "around"), list(layer_cases()))
def test_a_layer_has_the_types_and_the_values_of_one_made_of_collectives(
    api, axis_types, specs, around
):
    mesh, specs = harness.mesh(MESHES[axis_types], stage=2, dp=2, ep=2), SPECS[specs]
    check_vma, around = "unchecked" not in around, around.removesuffix("-unchecked")
    axes = batch_axes(around)
    given, want = operands_and_results(axes, 2 if around == "nested" else 4)
    control = in_shard_map(by_collectives, specs, around, check_vma)
    if api == "verbs":
        layer = in_shard_map(by_verbs, specs, around, check_vma)
    else:
        layer = as_moe(EVERYTHING if api == "everything" else {}, specs, check_vma)
        control = control if axis_types == "auto" else with_type_of_x(control)

    stage = None if around == "vmap" else "stage"
    with jax.set_mesh(mesh):
        arguments = [
            put(x, mesh, spec if axis is None else with_first_axis(stage, spec))
            for x, spec, axis in zip(given, [*specs, *[untagged(specs[1])] * 2], axes, strict=True)
        ]
        layer, control = (transformed(it, around, check_vma) for it in (layer, control))
        has_gradients = assert_like_control(layer, control, arguments, *want)
    # Every release can differentiate these, so there a control that fails is the test's fault.
    assert has_gradients or not check_vma or around in ("nested", "spmd", "partial")


def test_the_verbs_trace_under_a_vmap_that_names_its_mesh_axis():
    def round_trip(x, ids):
        routing = moeway.route(ids, num_experts=NUM_EXPERTS, axis_name="ep")
        return moeway.combine(moeway.dispatch(x, routing), routing), routing.kept

    mapped = harness.Program(
        round_trip, harness.mesh(stage=2, ep=2), in_specs=P("ep"), out_specs=P("ep")
    )
    _, x, ids, _ = operands(2, 4)
    out, kept = jax.eval_shape(jax.vmap(mapped.mapped, spmd_axis_name="stage"), x, ids)
    assert (out.shape, kept.shape) == (x.shape, ids.shape)


#: The types that an array may have along a tensor axis.
TYPES = {
    "invariant": P("ep"),
    "varying": P("ep", "tp"),
    "reduced": P("ep", reduced={"tp"}),
    "unreduced": P("ep", unreduced={"tp"}),
}


def tensor_mesh():
    return jax.set_mesh(harness.mesh((EXPLICIT,) * 2, ep=2, tp=2))


def assert_linear_map(fn, specs, out_specs, given, reference, **options):
    """A rank's function gives these types, and the values and the gradients of `reference`. The
    gradients have the types that JAX asks for, or it would refuse them."""

    def squares(fn):
        def loss(*arguments):
            out = fn(*arguments)
            return sum((plain(x) ** 2).sum() for x in jax.tree.leaves(out)), out

        return jax.grad(loss, range(len(given)), has_aux=True)

    want = jax.device_get(jax.jit(squares(reference))(*given))
    with tensor_mesh():
        mesh = jax.sharding.get_mesh()
        arguments = [put(x, mesh, spec) for x, spec in zip(given, specs, strict=True)]
        mapped = jax.shard_map(fn, in_specs=tuple(specs), out_specs=out_specs, **options)
        assert is_close(lowered(squares(mapped), arguments)[0], arguments, want)


def own_ids(ids):
    return jnp.asarray(ids).reshape(2, -1, ids.shape[1])[jax.lax.axis_index("ep")]


def test_each_array_of_a_dispatch_keeps_its_own_type_as_in_an_all_to_all():
    _, x, ids, _ = operands(8)
    counts = (ids[..., None] == np.arange(NUM_EXPERTS)).any(1).sum(1, keepdims=True)

    def round_trip(*xs):
        routing = moeway.route(own_ids(ids), num_experts=NUM_EXPERTS, axis_name="ep")
        outs = tuple(moeway.combine(rows, routing) for rows in moeway.dispatch(xs, routing))
        assert types_of(outs) == types_of(jax.lax.all_to_all(xs, "ep", 0, 0, tiled=True))
        return outs

    def reference(*xs):
        return tuple(x * counts.astype(np.float32) for x in xs)

    specs = tuple(TYPES.values())
    assert_linear_map(round_trip, specs, specs, [x + idx for idx in range(4)], reference)


@pytest.mark.long
@pytest.mark.parametrize("verb", ["dispatch", "combine"])
@pytest.mark.parametrize(
    ("x_type", "weights_type", "result_type"),
    [
        ("reduced", "reduced", "reduced"),
        ("reduced", "invariant", "reduced"),
        ("invariant", "reduced", "reduced"),
        ("varying", "reduced", "varying"),
        ("unreduced", "reduced", "unreduced"),
        ("unreduced", "invariant", "unreduced"),
        ("reduced", "unreduced", "unreduced"),
    ],
)
def test_weighted_rows_have_the_type_of_a_product(x_type, weights_type, result_type, verb):
    _, x, ids, weights = operands(8)

    def round_trip(x, weights):
        routing = moeway.route(own_ids(ids), num_experts=NUM_EXPERTS, axis_name="ep")
        first, last = (weights, None) if verb == "dispatch" else (None, weights)
        return moeway.combine(moeway.dispatch(x, routing, first), routing, last)

    def reference(x, weights):
        return x * (weights * (ids >= 0)).sum(1, keepdims=True)

    specs = TYPES[x_type], TYPES[weights_type]
    assert_linear_map(round_trip, specs, TYPES[result_type], (x, weights), reference)


@pytest.mark.long
@pytest.mark.parametrize("spec", TYPES.values(), ids=TYPES)
def test_fetched_experts_keep_their_type(spec):
    w, _, ids, _ = operands(8)
    ids[:] = 0, 1, -1

    def fetch(w):
        routing = moeway.route(own_ids(ids), num_experts=NUM_EXPERTS, axis_name="ep", spares=2)
        return moeway.fetch_experts(w, routing)

    groups = harness.run(
        lambda ids: moeway.route(ids, num_experts=NUM_EXPERTS, axis_name="ep", spares=2),
        ids,
        on=harness.mesh(ep=2),
    ).group_experts
    assert (groups >= 0).sum() > NUM_EXPERTS
    assert_linear_map(fetch, [spec], spec, [w], lambda w: w[groups] * (groups >= 0)[:, None, None])


@pytest.mark.parametrize("spec", [P("ep", "tp"), P(("ep", "tp"))], ids=str)
def test_an_explicit_axis_that_is_not_manual_splits_the_result_as_it_split_the_tokens(spec):
    def round_trip(x, ids):
        routing = moeway.route(ids, num_experts=NUM_EXPERTS, axis_name="ep")
        out = moeway.combine(moeway.dispatch(x, routing), routing)
        assert types_of(out) == types_of(jax.lax.all_to_all(x, "ep", 1, 1, tiled=True))
        return out

    with tensor_mesh():
        mesh, (_, x, ids, _) = jax.sharding.get_mesh(), operands(8, hidden=8)
        mapped = jax.shard_map(round_trip, in_specs=P("ep"), out_specs=P("ep"), axis_names={"ep"})
        out = jax.eval_shape(mapped, put(x, mesh, spec), put(ids, mesh, P(spec[0])))
        assert out.shape == (8, 8)


@pytest.mark.parametrize(
    ("x_spec", "weights_spec"),
    [
        (P(unreduced={"ep"}), P()),
        (P(unreduced={"tp"}), P("tp")),
        (P(unreduced={"tp"}), P(unreduced={"tp"})),
    ],
    ids=str,
)
def test_a_partial_sum_whose_terms_would_be_treated_unlike_is_refused(x_spec, weights_spec):
    def send(x, weights):
        routing = moeway.route(np.zeros((2, 1), int), num_experts=2, axis_name="ep")
        moeway.dispatch(x, routing, weights)

    with tensor_mesh(), pytest.raises(ValueError, match=r"a partial sum over .* finish the sum"):
        mesh, num_rows = jax.sharding.get_mesh(), 4 if any(untagged(weights_spec)) else 2
        x = jax.ShapeDtypeStruct((2, 4), "float32", sharding=NamedSharding(mesh, x_spec))
        weights = jax.ShapeDtypeStruct(
            (num_rows, 1), "float32", sharding=NamedSharding(mesh, weights_spec)
        )
        jax.eval_shape(jax.shard_map(send, out_specs=P()), x, weights)
