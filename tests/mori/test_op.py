"""The drop-in's op, with threads as ranks."""

import functools
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moeway import export_checks, mori, shmem
from support import drop_in, harness, pes
from support.drop_in import Quant, assert_same
from support.nesting import WRAPPERS


def run(body, world_size=3, **changes):
    """Calls `body(config)` on each rank."""

    def as_rank(rank):
        mori.jax.shmem_init_attr(rank, world_size)
        try:
            return body(drop_in.config(rank, world_size, **changes))
        finally:
            mori.jax.shmem_finalize()

    return pes.on_threads(as_rank, world_size)


def check(config, counts, **options):
    drop_in.check_round_trip(config, drop_in.inputs(config, counts, **options))


@pytest.mark.parametrize(
    ("counts", "dtype", "hidden_dim", "top_k"),
    [
        ([9], jnp.float32, 1, 1),
        ([9, 0, 4], jnp.bfloat16, 7, 16),
        ([0, 0], jnp.float16, 130, 4),
        ([3, 9], jnp.float8_e4m3fnuz, 3584, 2),
        ([1, 9, 2, 8, 0], jnp.float16, 130, 4),
    ],
)
def test_a_round_trip_has_the_references_bits(counts, dtype, hidden_dim, top_k):
    sizes = {"hidden_dim": hidden_dim, "num_experts_per_token": top_k}
    run(functools.partial(check, counts=counts, dtype=dtype), len(counts), **sizes)


def test_kernel_types_and_tuning_change_no_result():
    def body(config):
        for kernel in mori.cpp.EpDispatchCombineKernelType:
            config.kernel_type, config.gpu_per_node = kernel, 1 + kernel % 2
            config.block_num = config.warp_num_per_block = config.num_qp_per_pe = 3 * kernel
            config.use_external_inp_buf = bool(kernel % 2)
            check(config, [9, 5])

    run(body, 2)


@pytest.mark.parametrize("quant", list(Quant)[1:])
def test_quantisation_affects_only_the_rows_of_combine(quant):
    def body(config):
        for config.hidden_dim in (7, 7168, 113):
            everyone = drop_in.inputs(config, [9, 5])
            for rows, *_ in everyone:
                # Some blocks saturate e4m3, some do not, and some are zeros.
                rows[:, : rows.shape[1] // 3] *= 500
                rows[0, -130:] = 0
            drop_in.check_round_trip(config, everyone)

    run(body, 2, quant_type=quant)


def test_quantisation_hides_no_nan_and_no_infinity_but_by_saturating():
    def body(config):
        rows, firsts = np.ones((1, 112), np.float32), []
        rows[0, [0, 2]] = np.nan, -np.inf
        for config.quant_type in list(Quant)[1:]:
            op, ids = mori.jax.EpDispatchCombineOp(config), np.zeros((1, 4), np.int32)
            firsts.append(op.combine(op.dispatch(rows, None, None, ids)[0], None, ids)[0][0, :5])
        return firsts

    blockwise = [np.nan] * 4 + [1]
    got = run(body, 1, hidden_dim=112)[0]
    np.testing.assert_array_equal(got, [[np.nan, 1, -448, 1, 1], blockwise, blockwise])


def test_combine_follows_the_ops_latest_dispatch_from_any_program():
    def body(config):
        first, second = (mori.jax.EpDispatchCombineOp(config) for _ in range(2))
        stale, a, b = (drop_in.inputs(config, [9, 2, 6], seed=seed) for seed in range(3))
        dispatch, rank = jax.jit(first.dispatch), config.rank
        # The operands of these combines depend on no dispatch, so only the launches order them.
        rows_a, rows_b = (drop_in.dispatched(config, each)[0][0] for each in (a, b))
        rows_a, rows_b = (drop_in.expert(rows, rank).astype("f4") for rows in (rows_a, rows_b))
        combine = jax.jit(first.combine, static_argnames="call_reset")
        time.sleep(0.05 * rank)
        dispatch(*stale[rank])
        received_ids = dispatch(*a[rank])[1]
        second.dispatch(*b[rank], 3, 1, 2)
        got = [
            combine(rows_a, None, a[rank][3]),
            combine(rows_a, None, received_ids, call_reset=True),
            second.combine(rows_b, None, b[rank][3]),
            # An op that has not dispatched takes its config's latest, as in mori.
            mori.jax.EpDispatchCombineOp(config).combine(rows_b, None, b[rank][3]),
        ]
        own = (each[rank] for each in (a, a, b, b))
        assert_same(got, [(drop_in.combined(config, x.astype("f4"), i), None) for x, *_, i in own])

    run(body)


def test_independent_rounds_of_one_program_keep_their_order():
    def body(config):
        op = mori.jax.EpDispatchCombineOp(config)
        rounds = [drop_in.inputs(config, [9, 7], seed=seed)[config.rank] for seed in range(6)]

        def layer(rows, ids):
            received = op.dispatch(rows, None, None, ids)[0]
            return op.combine(drop_in.expert(received, config.rank), None, ids)[0]

        @jax.jit
        def unrolled_and_scanned(rows, ids):
            unrolled = jnp.stack(list(map(layer, rows, ids)))
            rows = jnp.where(jnp.isnan(unrolled).any(), 0, rows)
            return unrolled, jax.lax.map(lambda each: layer(*each), (rows, ids))

        expected = np.stack([drop_in.combined(config, rows, ids) for rows, *_, ids in rounds])
        rows, *_, ids = map(np.stack, zip(*rounds, strict=True))
        for _ in range(5):
            assert_same(unrolled_and_scanned(rows, ids), (expected, expected))

    run(body, 2, hidden_dim=8192)


def test_a_combine_undoes_the_dispatch_that_was_written_last_in_any_function():
    def body(config):
        op, other = (mori.jax.EpDispatchCombineOp(config) for _ in range(2))
        rounds = [
            drop_in.inputs(config, [9, 9], np.float32, seed)[config.rank]
            for seed in range(len(WRAPPERS))
        ]
        ones = drop_in.expert(np.ones((18, config.hidden_dim), np.float32), config.rank)

        @jax.jit
        def program(rounds):
            # No call uses a result of another, and nothing waits for a dispatch but the order.
            sums = []
            for (rows, *_, ids), wrap in zip(rounds, WRAPPERS, strict=True):
                op.dispatch(rows, None, None, jnp.flip(ids))
                wrap(lambda rows, ids: op.dispatch(jnp.sin(rows), None, None, ids))(rows, ids)
                other.dispatch(rows, None, None, jnp.flip(ids))
                sums.append(wrap(lambda ones, ids: op.combine(ones, None, ids)[0])(ones, ids))
            return sums, op.combine(ones, None, ids)[0]

        expected = [drop_in.combined(config, np.ones_like(x), ids) for x, *_, ids in rounds]
        assert_same(program(rounds), (expected, expected[-1]))

    run(body, 2)


def test_source_positions_refuse_the_count_of_another_dispatch():
    def body(config):
        op = mori.jax.EpDispatchCombineOp(config)
        count = op.dispatch(*drop_in.inputs(config, [9])[0])[2]
        with pytest.raises(Exception, match=f"latest dispatch received {count} rows"):
            jax.block_until_ready(op.get_dispatch_src_token_pos(count + 1))

    run(body, 1)


def test_the_received_ids_order_a_combine_after_an_inner_functions_dispatch():
    def body(config):
        op = mori.jax.EpDispatchCombineOp(config)
        rows, *_, ids = drop_in.inputs(config, [9, 9])[config.rank]

        @jax.jit
        def program(rows, ones):
            received_ids = jax.jit(lambda x: op.dispatch(jnp.sin(x), None, None, ids)[1])(rows)
            return op.combine(ones, None, received_ids)[0]

        got = program(rows, drop_in.expert(np.ones((18, 8192), np.float32), config.rank))
        assert_same(got, drop_in.combined(config, np.ones((9, 8192), np.float32), ids))

    run(body, 2, hidden_dim=8192)


def test_two_calls_of_one_rank_at_once_fail_and_the_other_ranks_are_told():
    def body(config):
        op, own = mori.jax.EpDispatchCombineOp(config), drop_in.inputs(config, [9])[0]
        never_set = shmem.malloc(1, np.int64)

        def call(_):
            with pytest.raises(Exception, match="two calls of one rank ran at the same time"):
                jax.block_until_ready(op.dispatch(*own))

        if config.rank == 0:
            # Rank 1 stays away, so whichever starts first is still open when the other does.
            pes.on_threads(call, 2)
        else:
            with pytest.raises(RuntimeError, match="rank 0 gave up: two calls"):
                shmem.wait_until(never_set, "==", 1)

    run(body, 2)


def test_what_is_left_out_comes_back_as_none():
    def body(config):
        everyone = drop_in.inputs(config, [4])
        (rows, weights, scales, ids), (full, _) = everyone[0], drop_in.dispatched(config, everyone)
        op = mori.jax.EpDispatchCombineOp(config)
        assert_same(op.dispatch(rows, None, scales, ids), (*full[:3], None, full[4]))
        assert_same(op.dispatch(rows, weights, None, ids), (*full[:4], None))
        config.scale_dim = 0
        assert_same(op.dispatch(rows, weights, np.ones((1, 1)), ids), (*full[:4], None))

    run(body, 1)


def test_with_x64_a_wide_index_is_not_cut_down_to_a_valid_one():
    def body(config):
        op, (rows, *_, ids) = mori.jax.EpDispatchCombineOp(config), drop_in.inputs(config, [4])[0]
        with jax.enable_x64():
            assert op.dispatch(rows, None, None, ids.astype(np.int64) + 2**32)[2] == 0

    run(body, 1)


@pytest.mark.parametrize("index", [np.int64(2**32), np.int64(-(2**32)), np.uint64(2**63)])
def test_a_numpy_index_that_does_not_fit_in_32_bits_is_skipped(index):
    def body(config):
        rows, ids = drop_in.inputs(config, [2])[0][0], np.full((2, 4), index)
        ids[1, 2] = 1
        _, got_ids, count, *_ = mori.jax.EpDispatchCombineOp(config).dispatch(rows, None, None, ids)
        assert count == 1 and got_ids[0].tolist() == [-1, -1, 1, -1]

    run(body, 1)


def test_the_cap_is_on_the_total_and_overflow_is_an_error_on_all_ranks():
    def body(config):
        op = mori.jax.EpDispatchCombineOp(config)

        def all_to_rank_1(counts):
            return [(*rest, np.full_like(ids, 2)) for *rest, ids in drop_in.inputs(config, counts)]

        message = "rank 1 would receive 7 tokens, but max_total_recv_tokens=5 gives it room for 6"
        fitting = all_to_rank_1([6, 0, 0])
        rows, ids, *_ = op.dispatch(*fitting[config.rank])
        with pytest.raises(Exception, match=f"mori.dispatch: {message}"):
            jax.block_until_ready(op.dispatch(*all_to_rank_1([6, 0, 1])[config.rank]))
        with pytest.raises(Exception, match=r"mori\.combine: rank \d: .* its latest one failed"):
            jax.block_until_ready(op.combine(rows, None, ids))
        drop_in.check_round_trip(config, fitting)

    run(body, max_total_recv_tokens=5)


def test_ranks_that_disagree_all_get_the_same_error_and_go_on():
    def body(config):
        def error_of(call):
            return harness.error_of(call).splitlines()[0]

        def dispatch(dtype=jnp.bfloat16, **changes):
            odd = drop_in.config(config.rank, 2, **(changes if config.rank else {}))
            own = drop_in.inputs(odd, [2], dtype if config.rank else jnp.bfloat16)[0]
            return mori.jax.EpDispatchCombineOp(odd).dispatch(*own)

        errors = [
            error_of(lambda: dispatch(hidden_dim=64)),
            error_of(lambda: dispatch(jnp.float16)),
            error_of(lambda: dispatch(num_experts_per_rank=3)),
        ]
        op = mori.jax.EpDispatchCombineOp(config)
        rows, ids, *_ = op.dispatch(*drop_in.inputs(config, [9])[0])
        errors.append(error_of(lambda: op.combine(rows[: 1 if config.rank else None], None, ids)))
        check(config, [3, 4])
        return errors

    first, second = run(body, 2)
    assert first == second
    assert "rank 0 calls dispatch of rows bfloat16[1, 130]" in first[0]
    assert "but rank 1 calls dispatch of rows bfloat16[1, 64]" in first[0]
    assert "but rank 1 calls dispatch of rows float16" in first[1]
    assert "num_experts_per_rank=2" in first[2] and "num_experts_per_rank=3" in first[2]
    assert "rank 1: the dispatch gave it" in first[3]


def test_a_full_heap_names_the_size_that_it_needs(monkeypatch):
    def body(config):
        with pytest.raises(Exception, match=r"heap of 65536 bytes .* needs \d+ bytes") as caught:
            check(config, [9, 9])
        config.hidden_dim = 8
        check(config, [9, 9])
        return str(caught.value).splitlines()[0]

    monkeypatch.setenv("MORI_SHMEM_HEAP_SIZE", "64K")
    assert len(set(run(body, 2, hidden_dim=8192))) == 1


def test_a_compiled_program_needs_an_init_and_outlives_it():
    config = drop_in.config(0, 1)
    everyone = drop_in.inputs(config, [5])
    program = jax.jit(mori.jax.EpDispatchCombineOp(config).dispatch).lower(*everyone[0]).compile()
    with pytest.raises(Exception, match=r"call mori\.jax\.shmem_init_attr\(0, 1\)"):
        jax.block_until_ready(program(*everyone[0]))
    for _ in range(2):
        got = run(lambda _: program(*everyone[0]), 1)[0]
        assert_same(got, drop_in.dispatched(config, everyone)[0])


def test_an_exported_program_runs():
    def body(config):
        everyone = drop_in.inputs(config, [5])
        program = jax.jit(mori.jax.EpDispatchCombineOp(config).dispatch)
        exported = jax.export.export(program, disabled_checks=export_checks())(*everyone[0])
        restored = jax.export.deserialize(exported.serialize())
        assert_same(restored.call(*everyone[0]), drop_in.dispatched(config, everyone)[0])

    run(body, 1)


def test_a_custom_vjp_makes_it_differentiable():
    def body(config):
        op = mori.jax.EpDispatchCombineOp(config)
        x, *_, ids = drop_in.inputs(config, [9, 4], np.float32)[config.rank]
        dispatch = jax.custom_vjp(lambda x: op.dispatch(x, None, None, ids)[0])
        dispatch.defvjp(
            lambda x: (dispatch(x), None), lambda _, g: (op.combine(g, None, ids)[0][: len(x)],)
        )

        def loss(x):
            return drop_in.expert(dispatch(x), config.rank).sum()

        expected = drop_in.combined(config, np.ones_like(x), ids)[: len(x)]
        assert_same(jax.jit(jax.grad(jax.checkpoint(loss)))(x), expected)

    run(body, 2)


def test_what_shapes_show_is_refused_while_tracing():
    config = drop_in.config(0, 2)
    op = mori.jax.EpDispatchCombineOp(config)
    (x, w, s, i), many = drop_in.inputs(config, [5, 10], np.float32)
    cases = [
        (ValueError, "10 tokens, but max_num_inp_token_per_rank=9", lambda: op.dispatch(*many)),
        (ValueError, r"input must .* \[rows, 130\]", lambda: op.dispatch(x[:, 1:], w, s, i)),
        (ValueError, r"weights must .* \[5, 4\]", lambda: op.dispatch(x, w[1:], s, i)),
        (ValueError, r"scales must .* \[5, 3\]", lambda: op.dispatch(x, w, s[0], i)),
        (ValueError, r"indices must .* \[rows, 4\]", lambda: op.combine(x, w, i.T)),
        (TypeError, "indices must be integers", lambda: op.dispatch(x, w, s, w)),
        (TypeError, "floating-point rows", lambda: op.combine(x.astype("i4"), w, i)),
        (TypeError, "no derivative", lambda: jax.jvp(lambda x: op.combine(x, w, i), (x,), (x,))),
    ]
    for kind, message, call in cases:
        with pytest.raises(kind, match=message):
            jax.jit(call).trace()
