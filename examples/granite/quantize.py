"""Measures what holding the experts in 8 bits does to the model's logits, memory and speed."""

import time
from pathlib import Path
from pydoc_data.topics import topics

import jax
import numpy as np
import options
from checkpoint import Checkpoint
from compare import differences
from model import Model, Weights, spread_experts


def expert_bytes(weights: Weights) -> int:
    experts = [(layer["up"], layer["down"]) for layer in weights["layers"]]
    return sum(array.nbytes for array in jax.tree.leaves(experts))


def perplexity(logits: np.ndarray, tokens: list[int]) -> float:
    log_shares = np.asarray(jax.nn.log_softmax(logits[:-1]))
    return float(np.exp(-log_shares[np.arange(len(tokens) - 1), tokens[1:]].mean()))


def step_seconds(models: list[Model], tokens: list[int]) -> np.ndarray:
    """The median time in which each model's layers take one token. The models take turns, so that
    the machine's noise reaches all alike."""
    caches = [model.new_caches(len(tokens)) for model in models]
    times = np.zeros((len(tokens), len(models)))
    for position, token in enumerate(tokens):
        for idx, model in enumerate(models):
            start = time.perf_counter()
            jax.block_until_ready(model.forward([token], caches[idx], position))
            times[position, idx] = time.perf_counter() - start
    # The first step compiles.
    return np.median(times[1:], axis=0)


def main() -> None:
    parser = options.parser(__doc__)
    parser.add_argument("--text", type=Path, help="by default, Python's own help topics")
    parser.add_argument("--tokens", type=options.positive, default=1024)
    parser.add_argument("--steps", type=options.positive, default=32, help="tokens that are timed")
    parser.add_argument(
        "--experts", nargs="+", choices=options.EXPERT_FORMATS, default=options.EXPERT_FORMATS
    )
    args = parser.parse_args()
    if args.text and not args.text.is_file():
        parser.error(f"--text must be a file, and there is none at {args.text}")
    mesh, checkpoint = options.start(args.ranks), Checkpoint(args.model)
    text = args.text.read_text() if args.text else "".join(topics.values())
    tokens = checkpoint.tokenizer.encode(text).ids[: args.tokens]
    if len(tokens) < 2:
        parser.error("it needs at least 2 tokens of text")

    experts = spread_experts(mesh, backend=args.backend)
    weights = {name: checkpoint.weights(mesh, name) for name in (None, *args.experts)}
    models = [Model(checkpoint.config, own, mesh, experts) for own in weights.values()]
    seconds = step_seconds(models, tokens[: args.steps + 1])
    want = models[0].logits(tokens)
    print(
        f"{'experts':<10}{'MiB':>8}{'ms a token':>12}{'perplexity':>12}"
        f"{'largest':>10}{'RMS':>10}{'mean KL':>10}   same best token"
    )
    for (name, own), model, step in zip(weights.items(), models, seconds, strict=True):
        got = model.logits(tokens) if name else want
        costs = f"{name or 'as stored':<10}{expert_bytes(own) / 2**20:>8.4g}{1000 * step:>12.1f}"
        print(f"{costs}{perplexity(got, tokens):>12.3f}{differences(got, want)}", flush=True)


if __name__ == "__main__":
    main()
