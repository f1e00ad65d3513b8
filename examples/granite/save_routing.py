"""Saves the experts that one layer's router chooses for a text, as uint8 `[tokens, top_k]`."""

from pathlib import Path

import numpy as np
import options
from checkpoint import Checkpoint
from model import Model, load_of, spread_experts


def main() -> None:
    parser = options.parser(__doc__)
    parser.add_argument("text", type=Path, help="a text file")
    parser.add_argument("output", type=Path, help="the .npy file to write")
    parser.add_argument("--tokens", type=options.positive, default=2048)
    parser.add_argument("--layer", type=int, help="by default, the layer of median skew")
    parser.add_argument(
        "--plot", type=Path, help="draw that layer's load, with spares, to this image"
    )
    args = parser.parse_args()
    try:
        text = args.text.read_text()
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {args.text}: {error}")
    mesh, checkpoint = options.start(args.ranks), Checkpoint(args.model)
    config = checkpoint.config
    tokens = checkpoint.tokenizer.encode(text).ids[: args.tokens]
    if len(tokens) < args.tokens:
        parser.error(f"{args.text} has only {len(tokens)} tokens, not {args.tokens}")
    if args.tokens % args.ranks:
        parser.error(f"--ranks {args.ranks} does not divide --tokens {args.tokens}")
    if args.layer not in (None, *range(config.num_hidden_layers)):
        parser.error(f"--layer must be from 0 to {config.num_hidden_layers - 1}")

    model = Model(
        config, checkpoint.weights(mesh), mesh, spread_experts(mesh, backend=args.backend)
    )
    choices = np.array(model.forward(tokens, model.new_caches(len(tokens)))[1], np.uint8)
    busiest = [np.bincount(ids.ravel()).max() for ids in choices]
    layer = (
        np.argsort(busiest, stable=True)[len(busiest) // 2] if args.layer is None else args.layer
    )
    np.save(args.output, choices[layer])

    num_experts = config.num_local_experts
    load = load_of(mesh, choices[layer], num_experts, spares=num_experts // mesh.size)
    print(f"Saved layer {layer} to {args.output}.\n{load}")
    if args.plot:
        load.plot(args.plot)


if __name__ == "__main__":
    main()
