"""Checks the spread model against a dense run on one device, with spares and a placement too, and
measures what each wire format does to its logits."""

import sys

import jax
import numpy as np
import options
from checkpoint import AXIS, Checkpoint
from jax.sharding import Mesh
from model import Model, Stopwatch, dense_experts, load_of, place_experts, spread_experts

#: The largest difference in a logit, relative to the largest logit, that rounding explains.
TOLERANCE = 1e-4


def generate(name: str, model: Model, prompt: list[int], max_tokens: int) -> list[int]:
    stopwatch = Stopwatch()
    tokens = list(stopwatch.watch(model.generate(prompt, max_tokens)))
    print(f"{name}: {stopwatch}", flush=True)
    return tokens


def differences(got: np.ndarray, want: np.ndarray) -> str:
    """The largest and the RMS difference of two sets of logits, the mean KL divergence of `got`
    from `want`, and how often their best tokens are the same."""
    log_got, log_want = (np.asarray(jax.nn.log_softmax(x), np.float64) for x in (got, want))
    divergence = (np.exp(log_want) * (log_want - log_got)).sum(-1).mean()
    same_best = (got.argmax(-1) == want.argmax(-1)).sum()
    largest, typical = np.abs(got - want).max(), np.sqrt(np.mean((got - want) ** 2))
    return f"{largest:>10.1e}{typical:>10.1e}{abs(divergence):>10.1e}{same_best:>8} of {len(got)}"


def main() -> int:
    parser = options.parser(__doc__)
    parser.add_argument("prompt", nargs="?", default=options.PROMPT)
    parser.add_argument("--max-tokens", type=options.positive, default=48)
    parser.add_argument("--save", help="write the tokens and logits, for against_transformers.py")
    args = parser.parse_args()
    mesh, checkpoint = options.start(args.ranks), Checkpoint(args.model)
    config, prompt = checkpoint.config, checkpoint.chat(args.prompt)

    alone = Mesh(mesh.devices[:1], AXIS)
    model = Model(config, checkpoint.weights(alone, experts="float32"), alone, dense_experts)
    dense_answer = generate("dense, on one device", model, prompt, args.max_tokens)
    want = model.logits(prompt + dense_answer)
    del model

    weights = checkpoint.weights(mesh)
    models = {
        wire: Model(config, weights, mesh, spread_experts(mesh, wire=wire, backend=args.backend))
        for wire in (None, "fp8", "mxfp8", "fp4", "mxfp4")
    }
    answer = generate(f"moeway, on {args.ranks} ranks", models[None], prompt, args.max_tokens)
    tokens, answers = prompt + dense_answer, {None: answer}
    logits = {wire: model.logits(tokens) for wire, model in models.items()}

    def try_balanced(name: str, **moe_options: int) -> None:
        model = Model(
            config, weights, mesh, spread_experts(mesh, backend=args.backend, **moe_options)
        )
        answers[name] = generate(f"with {name}", model, prompt, args.max_tokens)
        logits[name] = model.logits(tokens)

    num_local = config.num_local_experts // mesh.size
    try_balanced("spares", spares=num_local)
    _, choices = models[None].forward(prompt, models[None].new_caches(len(prompt)))
    for layer, ids in zip(weights["layers"], choices, strict=True):
        load = load_of(mesh, np.asarray(ids), config.num_local_experts)
        place_experts(mesh, layer, load.suggested_placement(num_local + 1))
    try_balanced("placement")
    if args.save:
        np.savez(args.save, prompt=prompt, answer=answer, tokens=tokens, logits=logits[None])

    print(f"\n{checkpoint.tokenizer.decode(answer)}\n")
    print(f"Differences from the dense logits, the largest of which is {np.abs(want).max():.1f}:")
    print(f"{'option':<10}{'largest':>10}{'RMS':>10}{'mean KL':>10}   same best token")
    for name, got in logits.items():
        print(f"{name!s:<10}{differences(got, want)}")
    if unlike := [name for name, got in answers.items() if got != dense_answer]:
        text = checkpoint.tokenizer.decode(dense_answer)
        print(f"FAILED with {unlike}: the dense model says: {text}")
    elif not all(
        np.abs(logits[name] - want).max() <= TOLERANCE * np.abs(want).max() for name in answers
    ):
        print("FAILED: the logits differ by more than rounding.")
    else:
        print("OK: the same text, and the same logits within rounding.")
        return 0
    return 1


if __name__ == "__main__":
    sys.exit(main())
