"""mori's config, and its packed form in both layouts."""

import dataclasses
import itertools

import numpy as np
import pytest

from moeway.mori import cpp
from moeway.mori.jax import EpDispatchCombineOp
from support import drop_in

Config = cpp.EpDispatchCombineConfig
NEW = [1, 3, 8, 7168, 32, 5, 4, 4096, 33, 56, 1000, 16, 80, 0, 4, 6, 17, 2, 3, 0]
OLD = [1, 3, 8, 7168, 32, 5, 4, 4096, 33, 56, 16, 80, 0, 4, 6, 17, 2, 3, 0]
FIELDS = """rank world_size hidden_dim scale_dim scale_type_size max_token_type_size
    max_num_inp_token_per_rank num_experts_per_rank num_experts_per_token max_total_recv_tokens
    warp_num_per_block block_num use_external_inp_buf kernel_type gpu_per_node rdma_block_num
    num_qp_per_pe quant_type"""


def test_the_fields_have_moris_order_and_defaults():
    config = Config(*NEW[1:-1])
    assert [getattr(config, name) for name in FIELDS.split()] == NEW[1:-1]
    assert config.to_packed_array() == NEW
    assert Config().to_packed_array() == [1, *[0] * 12, 1, 0, 8, 0, 1, 0, 0]


def test_the_enums_have_moris_values():
    kernels = "IntraNode InterNode InterNodeV1 InterNodeV1LL AsyncLL IntraNodeLL"
    quants = "None_ Fp8DirectCast Fp8BlockwiseQuant Fp4BlockwiseQuant"
    for enum, names in [(cpp.EpDispatchCombineKernelType, kernels), (drop_in.Quant, quants)]:
        assert [(member.value, member.name) for member in enum] == list(enumerate(names.split()))


def test_only_the_length_tells_the_layouts_apart():
    new, old = Config.from_packed_array(np.int32(NEW)), Config.from_packed_array(OLD)
    assert vars(old) == vars(new) | {"max_total_recv_tokens": 0}
    assert new.kernel_type is cpp.EpDispatchCombineKernelType.AsyncLL
    assert old.to_packed_array(old_layout=True) == OLD
    with pytest.raises(ValueError, match="cannot hold max_total_recv_tokens"):
        new.to_packed_array(old_layout=True)


@pytest.mark.parametrize("old_layout", [False, True])
def test_a_config_survives_packing_and_unpacking(old_layout):
    rng = np.random.default_rng(0)
    for flag, kernel, quant in itertools.product([False, True], range(6), range(4)):
        config = Config(*rng.integers(0, 2**31, 18))
        config.use_external_inp_buf, config.kernel_type, config.quant_type = flag, kernel, quant
        config.max_total_recv_tokens *= not old_layout
        packed = config.to_packed_array(old_layout=old_layout)
        assert len(packed) == 20 - old_layout
        assert vars(Config.from_packed_array(packed)) == vars(config)


@pytest.mark.parametrize(
    ("packed", "message"),
    [
        ([2, *NEW[1:]], "version is 2, not 1"),
        ([0, *OLD[1:]], "version is 0, not 1"),
        ([], "length is 0, not 19 or 20"),
        (OLD[:-1], "length is 18, not 19 or 20"),
        ([*NEW, 0], "length is 21, not 19 or 20"),
        ([*NEW[:14], 6, *NEW[15:]], "kernel_type is 6"),
        ([*OLD[:17], 4, 0], "quant_type is 4"),
        ([*NEW[:3], -1, *NEW[4:]], "hidden_dim is -1"),
        ([*NEW[:3], 2**31, *NEW[4:]], "does not fit in int32"),
    ],
)
def test_a_bad_packed_form_is_named(packed, message):
    with pytest.raises(ValueError, match=message):
        Config.from_packed_array(packed)


@pytest.mark.parametrize(("total", "per_rank"), [(0, 100), (1, 1), (17, 3), (800, 100), (900, 100)])
def test_the_sizes_of_the_buffers_follow_from_the_limits_on_tokens(total, per_rank):
    config = Config(world_size=8, max_num_inp_token_per_rank=100, max_total_recv_tokens=total)
    assert (config.max_num_tokens_to_send_per_rank(), config.max_num_tokens_to_send()) == (100, 800)
    assert config.max_num_tokens_to_recv_per_rank() == per_rank
    assert config.max_num_tokens_to_recv() == 8 * per_rank


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("world_size", 0),
        ("rank", 2),
        ("hidden_dim", 0),
        ("num_experts_per_rank", 0),
        ("num_experts_per_token", 0),
        ("max_num_inp_token_per_rank", 2**30),
    ],
)
def test_an_op_refuses_a_config_that_cannot_run(field, value):
    with pytest.raises(ValueError, match=f"bad config: {field} is {value}"):
        EpDispatchCombineOp(dataclasses.replace(drop_in.config(0, 2), **{field: value}))
