"""The commands of examples/granite, on a tiny random model, and of examples/train."""

import json
import os
import re
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from support import TESTS

CONFIG = {
    "model_type": "granitemoe",
    "hidden_act": "silu",
    "tie_word_embeddings": True,
    "attention_bias": False,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "num_local_experts": 8,
    "num_experts_per_tok": 3,
    "attention_multiplier": 0.5,
    "embedding_multiplier": 0.1,
    "residual_multiplier": 0.7,
    "logits_scaling": 2.0,
    "rms_norm_eps": 1e-6,
    "rope_theta": 100.0,
    "eos_token_id": 99,
}
LAYER = {
    "input_layernorm": (32,),
    "post_attention_layernorm": (32,),
    "self_attn.q_proj": (32, 32),
    "self_attn.k_proj": (16, 32),
    "self_attn.v_proj": (16, 32),
    "self_attn.o_proj": (32, 32),
    "block_sparse_moe.router.layer": (8, 32),
    "block_sparse_moe.input_linear": (8, 24, 32),
    "block_sparse_moe.output_linear": (8, 32, 12),
}
WORDS = [f"w{idx}" for idx in range(41)]
PROMPT = "--max-tokens", 8, "w1 w2 w3 w4"


def run(script, *args, optimisation=0):
    """The output of an example. A level of `optimisation` above 0 pays only for a long run."""
    done = subprocess.run(
        [sys.executable, TESTS.parent / "examples" / script, *map(str, args)],
        env={**os.environ, "XLA_FLAGS": f"--xla_backend_optimization_level={optimisation}"},
        capture_output=True,
        text=True,
        timeout=280,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("granite"), np.random.default_rng(0)
    shapes = {f"layers.{idx}.{name}": shape for idx in range(2) for name, shape in LAYER.items()}
    shapes |= {"embed_tokens": (len(WORDS), 32), "norm": (32,)}
    weights = {
        f"model.{name}.weight": rng.normal(0, 0.5, shape).astype(ml_dtypes.bfloat16)
        for name, shape in shapes.items()
    }
    save_file(weights, folder / "model.safetensors")
    vocabulary = {word: idx for idx, word in enumerate(WORDS)}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "w0"},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "config.json").write_text(json.dumps(CONFIG))
    return folder


@pytest.fixture(scope="module")
def comparison(tiny, tmp_path_factory):
    """What compare.py prints, and the arrays that it saves."""
    path = tmp_path_factory.mktemp("comparison") / "run.npz"
    output = run("granite/compare.py", "--save", path, "--model", tiny, *PROMPT)
    return output, dict(np.load(path))


@pytest.mark.long
def test_granite_matches_its_dense_form(comparison):
    output, _ = comparison
    errors = {row[0]: float(row[1]) for row in re.findall(r"^(None|\w*fp\d) +(\S+)", output, re.M)}
    assert re.search(r"^spares .*^placement .*^OK", output, re.M | re.S)
    assert 100 * errors["None"] < errors["fp8"] < errors["fp4"]
    assert 100 * errors["None"] < errors["mxfp8"] < errors["mxfp4"]


@pytest.mark.long
def test_granites_cache_changes_no_token(comparison):
    # The answer was decoded through the cache, and the logits come from one pass over all tokens.
    _, saved = comparison
    assert len(set(saved["answer"])) > 2
    np.testing.assert_array_equal(saved["logits"][-9:-1].argmax(-1), saved["answer"])


@pytest.mark.long
def test_granite_generates_the_same_answer_on_two_ranks(tiny, comparison):
    _, saved = comparison
    text = run("granite/generate.py", "--ranks", 2, "--model", tiny, *PROMPT)
    assert text.split() == [WORDS[token] for token in saved["answer"]]


def test_granite_saves_a_routing(tiny, tmp_path):
    (tmp_path / "text").write_text(" ".join(WORDS))
    output = run(
        *("granite/save_routing.py", tmp_path / "text", tmp_path / "ids.npy"),
        *("--model", tiny, "--tokens", 40, "--ranks", 2),
    )
    ids = np.load(tmp_path / "ids.npy")
    assert (ids.dtype, ids.shape) == (np.uint8, (40, 3))
    assert f"{np.bincount(ids.ravel() // 4).max()} rows at most" in output


@pytest.mark.long
def test_granite_stays_close_to_itself_with_experts_of_8_bits(tiny, tmp_path):
    (tmp_path / "text").write_text(" ".join(WORDS))
    options = "--model", tiny, "--ranks", 2
    output = run("granite/quantize.py", *options, "--text", tmp_path / "text", "--steps", 2)
    rows = {row[:10].strip(): row[10:].split() for row in output.splitlines()[1:]}
    stored = rows.pop("as stored")
    assert list(rows) == ["int8", "fp8", "mxfp8"]
    for size, _, _, _, _, divergence, *_ in rows.values():
        assert float(size) < 0.7 * float(stored[0])
        assert 0 < float(divergence) < 0.01
    assert run("granite/generate.py", *options, "--experts=int8", "--max-tokens=3", "w1").split()


def train(*options, first_gap=1e-4, gap=1e-2):
    """The columns of the table that it prints, once the losses have been compared."""
    output = run("train/train.py", *options, optimisation=1)
    rows = re.findall(r"^ +(\d+) +(\S+) +(\S+) +(\S+) +(\S+) +(\S+)%$", output, re.M)
    steps, losses, dense_losses, *load = np.float64(rows).T
    assert losses[-1] < 0.6 * losses[0]
    np.testing.assert_allclose(losses[:2], dense_losses[:2], rtol=first_gap)
    np.testing.assert_allclose(losses, dense_losses, rtol=gap)
    return steps, *load


@pytest.mark.long
def test_training_follows_the_dense_model_for_100_steps():
    steps, _, _, dropped = train()
    assert steps[-1] == 100
    assert dropped.max() > 1


@pytest.mark.long
@pytest.mark.parametrize("router", ["balance", "collapse"])
def test_training_in_fp8_follows_bfloat16_for_100_steps(router):
    steps, _, _, dropped = train("--fp8", f"--router={router}", first_gap=2e-3, gap=2e-2)
    assert steps[-1] == 100
    assert not dropped.any()


@pytest.mark.long
def test_with_spares_training_follows_the_dense_model_while_the_router_collapses():
    _, skew, imbalance, dropped = train(
        "--router=collapse", "--spares", "--dp=1", "--ep=4", "--steps=40"
    )
    assert skew[0] < 2 < 3.5 < skew[-1]
    assert (imbalance == 1).all()
    assert not dropped.any()
