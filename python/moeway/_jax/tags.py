"""How a value inside `shard_map` relates to the same value on the other devices of a mesh axis.

Along each manual axis it is *invariant* (equal everywhere), *varying*, *unreduced* (a term of a sum
that is yet to be taken) or *reduced* (equal everywhere, with a gradient that stays unreduced). Few
of JAX's operations take the last two tags. So moeway takes them off on the way in, works on varying
values, and puts them back on the way out. None of these casts moves or changes data.
"""

from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

State = Literal["invariant", "varying", "reduced", "unreduced"]


class Tags(NamedTuple):
    """The manual axes along which a value is in each state but the invariant one."""

    varying: frozenset[str]
    reduced: frozenset[str]
    unreduced: frozenset[str]


def of(x: Any) -> Tags:
    """The tags of an array. All are empty under `check_vma=False`."""
    return _of_type(jax.typeof(x))


def _of_type(aval: Any) -> Tags:
    if hasattr(aval, "manual_axis_type"):
        own = aval.manual_axis_type
        return Tags(own.varying, own.reduced, own.unreduced)
    spec, manual = aval.sharding.spec, frozenset(aval.sharding.mesh.manual_axes)
    return Tags(aval.vma, spec.reduced & manual, spec.unreduced & manual)


def check_is_sum(name: str, tagged: Any) -> None:
    """Refuses a spec or a type that is unreduced for a maximum or a minimum, as later JAX has."""
    kind = getattr(tagged, "unreduced_kind", None)
    if kind is not None and kind.name != "sum":
        raise ValueError(f"{name} is unreduced for a {kind.name}, but moeway takes only sums")


def to_varying(x: jax.Array, axes: Iterable[str]) -> jax.Array:
    """`x` as varying along `axes`, whatever it was. An unreduced value becomes this device's term,
    which only a linear function may read, and whose result must be made unreduced again."""
    own, axes = of(x), frozenset(axes)
    if unreduced := _in_order(axes & own.unreduced):
        check_is_sum("an operand", getattr(jax.typeof(x), "manual_axis_type", None))
        x = _cast_p.bind(x, axes=unreduced, to="varying")
    for names in axes & own.reduced, axes.difference(*own):
        x = jax.lax.pcast(x, _in_order(names), to="varying")
    return x


def from_varying(x: jax.Array, axes: Iterable[str], to: State) -> jax.Array:
    """A value that varies along `axes`, in another state. For `"invariant"` and `"reduced"`, the
    caller knows that it is equal on all those devices."""
    if not (names := _in_order(axes)):
        return x
    if to == "unreduced":
        return jax.lax.pcast(x, names, to="unreduced")
    return _cast_p.bind(x, axes=names, to=to)


def without_reduced(x: jax.Array, varying: Iterable[str] = ()) -> jax.Array:
    """A reduced value as an invariant one, but as a varying one along the axes in `varying`."""
    reduced = of(x).reduced
    return from_varying(to_varying(x, reduced), reduced.difference(varying), "invariant")


def hide_varying(x: jax.Array, axes: Iterable[str]) -> jax.Array:
    """`x` with no record of varying along `axes`, as code under `check_vma=False` expects it."""
    return _record_p.bind(x, axes=names, to="invariant") if (names := _in_order(axes)) else x


def show_varying(x: jax.Array, axes: Iterable[str]) -> jax.Array:
    """Undoes `hide_varying`. Unlike that of `to_varying`, its gradient is not summed."""
    return _record_p.bind(x, axes=names, to="varying") if (names := _in_order(axes)) else x


def _in_order(axes: Iterable[str]) -> tuple[str, ...]:
    axes = set(axes)
    return tuple(name for name in jax.sharding.get_abstract_mesh().axis_names if name in axes)


def _cast_type(aval: Any, *, axes: tuple[str, ...], to: State) -> Any:
    new = {
        state: names.union(axes) if state == to else names.difference(axes)
        for state, names in _of_type(aval)._asdict().items()
    }
    if hasattr(aval, "manual_axis_type"):
        return aval.update(manual_axis_type=type(aval.manual_axis_type)(**new))
    varying = new.pop("varying")
    spec = aval.sharding.spec.update(**new)
    return aval.update(vma=varying, sharding=aval.sharding.update(spec=spec))


def _transpose_cast(cotangent: Any, _: Any, *, axes: tuple[str, ...], to: State) -> list[Any]:
    if to == "varying":
        return [from_varying(cotangent, axes, "reduced")]
    cotangent = to_varying(cotangent, axes)
    if to == "invariant":
        # Each device has the whole gradient, and a sum over the devices must count it once.
        cotangent = jnp.where(jax.lax.axis_index(axes) == 0, cotangent, jnp.zeros_like(cotangent))
    return [cotangent]


def _transpose_record(cotangent: Any, _: Any, *, axes: tuple[str, ...], to: State) -> list[Any]:
    return [(hide_varying if to == "varying" else show_varying)(cotangent, axes)]


def _define(name: str, transpose: Callable[..., list[Any]]) -> Primitive:
    def unless_zero(cotangent: Any, x: Any, **params: Any) -> list[Any]:
        return [None] if isinstance(cotangent, ad.Zero) else transpose(cotangent, x, **params)

    def on_terms(x: Any, *, axes: tuple[str, ...], to: State) -> Any:
        """Later releases of JAX turn an unreduced value into a varying one before they lower it."""
        aval: Any = jax.typeof(x)
        (term,) = aval.lower_val(x)
        term = term if of(x).unreduced.issuperset(axes) else primitive.bind(term, axes=axes, to=to)
        return _cast_type(aval, axes=axes, to=to).raise_val(term)

    primitive = Primitive(f"moeway_{name}")
    primitive.def_abstract_eval(_cast_type)
    primitive.is_high = lambda aval, **_: aval.is_high  # type: ignore[method-assign]
    primitive.to_lojax = on_terms
    ad.deflinear2(primitive, unless_zero)
    batching.defvectorized(primitive)
    mlir.register_lowering(primitive, lambda _, x, *, axes, to: [x])
    return primitive


#: The casts that `jax.lax.pcast` lacks: unreduced to varying, and varying to reduced or invariant.
_cast_p = _define("cast", _transpose_cast)
#: Changes what a type records of a value that varies before and after.
_record_p = _define("record", _transpose_record)
