"""Answers a prompt with Granite, its experts spread over ranks by moeway."""

import sys

import jax
import options
from checkpoint import Checkpoint
from model import Model, Stopwatch, spread_experts
from tokenizers.decoders import DecodeStream

import moeway

MATMULS = {"grouped_matmul": moeway.grouped_matmul, "ragged_dot": jax.lax.ragged_dot}


def main() -> None:
    parser = options.parser(__doc__)
    parser.add_argument("prompt", nargs="?", default=options.PROMPT)
    parser.add_argument("--max-tokens", type=options.positive, default=128)
    parser.add_argument(
        "--wire", choices=options.WIRE_FORMATS, help="quantise the rows that travel"
    )
    parser.add_argument("--matmul", choices=MATMULS, default="grouped_matmul")
    parser.add_argument("--experts", choices=options.EXPERT_FORMATS, help="hold them in 8 bits")
    args = parser.parse_args()
    if args.experts and args.matmul == "ragged_dot":
        parser.error("--experts needs --matmul grouped_matmul, which takes quantised weights")

    mesh, checkpoint = options.start(args.ranks), Checkpoint(args.model)
    print(f"Loading {args.model} on {args.ranks} ranks", file=sys.stderr)
    weights = checkpoint.weights(mesh, "float32" if args.matmul == "ragged_dot" else args.experts)
    experts = spread_experts(mesh, MATMULS[args.matmul], wire=args.wire, backend=args.backend)
    model = Model(checkpoint.config, weights, mesh, experts)

    stopwatch, stream = Stopwatch(), DecodeStream(checkpoint.tokenizer, skip_special_tokens=True)
    for token in stopwatch.watch(model.generate(checkpoint.chat(args.prompt), args.max_tokens)):
        print(stream.step(token) or "", end="", flush=True)
    print(flush=True)
    print(f"[{stopwatch}]", file=sys.stderr)


if __name__ == "__main__":
    main()
