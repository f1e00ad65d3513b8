"""`grouped_matmul` on the CPU: beside one XLA product, and with weights of 8 bits when decoding."""

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import moeway
from moeway._cli.bench import workers, workload
from moeway._cli.bench.report import Row, Table, progress
from moeway._cli.bench.timing import race
from moeway._cli.bench.workload import Options
from moeway._formats import Format

NUM_ROWS, WIDTH, NUM_EXPERTS = 8192, 1024, 32
#: Eight of DeepSeek-V3's matrices. In 8 bits they take 112 MiB, which no core's cache holds.
DECODE_WEIGHTS = 8, 7168, 2048
DECODE_ROWS = 1, 2, 4, 8, 32
#: After a product, NumPy's threads spin for some time, which would slow the next contender.
_PAUSE_SECONDS = 0.1


def run(options: Options) -> Iterator[Table]:
    """Yields the table of many rows, and that of decoding."""
    progress("grouped_matmul, many rows")
    yield Table(
        "grouped",
        f"grouped_matmul: {NUM_ROWS} rows of {WIDTH}, over {NUM_EXPERTS} experts of that width",
        workers.run(many_rows, options.rounds),
        "XLA does the same arithmetic as one product, with a single matrix for all rows.",
    )
    progress("grouped_matmul, decoding")
    yield Table(
        "grouped_decode",
        "grouped_matmul when decoding: {} experts of {} x {}".format(*DECODE_WEIGHTS),
        workers.run(decoding, options.rounds),
        '"n: ms" is for n rows of bfloat16 an expert, and "n: gain" is the time with bfloat16\n'
        "weights over that. With more rows arithmetic takes the time, and no format saves any.",
    )


def many_rows(rounds: int) -> list[Row]:
    """The product and each of its gradients, for groups of about equal size."""
    rng = np.random.default_rng(0)
    sizes = rng.multinomial(NUM_ROWS, [1 / NUM_EXPERTS] * NUM_EXPERTS).astype(np.int32)
    shapes = (NUM_ROWS, WIDTH), (NUM_EXPERTS, WIDTH, WIDTH), (NUM_ROWS, WIDTH)
    drawn = [rng.standard_normal(shape, np.float32) / 8 for shape in shapes]
    table, on_device = [], jnp.asarray(sizes)
    for dtype in "float32", "bfloat16":
        rows, weights, cotangent = (jnp.asarray(x, dtype) for x in drawn)
        wide = [np.asarray(x, np.float32) for x in (rows, weights, cotangent)]
        for part in "product", "rows' gradient", "weights' gradient":
            grouped = _part(part, functools.partial(moeway.grouped_matmul, group_sizes=on_device))
            contenders: dict[str, Callable[[], Any]] = {
                "moeway": functools.partial(grouped, rows, weights, cotangent),
                "XLA": functools.partial(_part(part, jnp.dot), rows, weights[0], cotangent),
                "NumPy loop": functools.partial(_numpy_loop, part, sizes, *wide),
            }
            workload.check(contenders["moeway"](), jnp.asarray(contenders["NumPy loop"]()), 0.01)
            if dtype != "float32":
                del contenders["NumPy loop"]
            times = race(contenders, rounds, lambda: time.sleep(_PAUSE_SECONDS), warm_ups=1)
            figures = {f"{name} ms": best for name, best in times.items()}
            ratio = times["moeway"] / times["XLA"]
            table.append({"dtype": dtype, "of": part, "moeway / XLA": ratio, **figures})
    return table


def _part(part: str, product: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    @jax.jit
    def compute(rows: jax.Array, weights: jax.Array, cotangent: jax.Array) -> jax.Array:
        out, pull_back = jax.vjp(product, rows, weights)
        return out if part == "product" else pull_back(cotangent)[part == "weights' gradient"]

    return compute


def _numpy_loop(
    part: str, sizes: np.ndarray, rows: np.ndarray, weights: np.ndarray, cotangent: np.ndarray
) -> np.ndarray:
    out = np.empty_like(weights if part == "weights' gradient" else rows)
    for idx, end in enumerate(np.cumsum(sizes)):
        own = slice(end - sizes[idx], end)
        if part == "product":
            np.matmul(rows[own], weights[idx], out=out[own])
        elif part == "rows' gradient":
            np.matmul(cotangent[own], weights[idx].T, out=out[own])
        else:
            np.matmul(rows[own].T, cotangent[own], out=out[idx])
    return out


def decoding(rounds: int) -> list[Row]:
    """A row for each way to store the weights. Each turn reads all of them from memory."""
    rng, (num_experts, num_inputs, _) = np.random.default_rng(0), DECODE_WEIGHTS
    matrix = jnp.asarray(rng.standard_normal((1, *DECODE_WEIGHTS[1:]), np.float32), jnp.bfloat16)
    stored: dict[str, Any] = {"bfloat16": matrix}
    formats: tuple[Format, ...] = "int8", "fp8", "mxfp8"
    for format in formats:
        for axis in 1, 2:
            stored[f"{format}, axis={axis}"] = moeway.quantize(matrix, format, axis)
    stored |= {f"plain {format}": stored[f"{format}, axis=1"].values for format in formats[:2]}

    def for_all_experts(x: jax.Array) -> jax.Array:
        return jnp.asarray(np.repeat(np.asarray(x), num_experts, 0))

    weights = jax.tree.map(for_all_experts, stored)
    table: dict[str, Row] = {name: {"weights": name} for name in stored}
    product = jax.jit(moeway.grouped_matmul)
    for count in DECODE_ROWS:
        sizes = jnp.full(num_experts, count)
        rows = jnp.asarray(rng.standard_normal((num_experts * count, num_inputs)), jnp.bfloat16)
        contenders = {
            name: functools.partial(product, rows, own, sizes) for name, own in weights.items()
        }
        for name, own in stored.items():
            wide = own.dequantize() if isinstance(own, moeway.Quantized) else own
            want = jnp.dot(rows.astype(np.float32), wide[0].astype(np.float32))
            workload.check(contenders[name](), want, 0.02)
        times = race(contenders, 3 * rounds)
        for name, best in times.items():
            table[name] |= {f"{count}: ms": best, f"{count}: gain": times["bfloat16"] / best}
    return list(table.values())
