"""The options that the commands share."""

import argparse
import sys

import jax
import numpy as np
from checkpoint import AXIS, DEFAULT
from jax.sharding import Mesh

PROMPT = "Explain in a few sentences how a mixture-of-experts language model works."
WIRE_FORMATS = "fp8", "fp4", "mxfp8", "mxfp4"
EXPERT_FORMATS = "int8", "fp8", "mxfp8"


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", default=DEFAULT, help="a folder, or a name on the Hub")
    parser.add_argument("--ranks", type=positive, default=4, help="devices (default: 4)")
    parser.add_argument("--backend", choices=["auto", "native", "xla"], default="auto")
    return parser


def start(num_ranks: int) -> Mesh:
    """The mesh of the first devices. Without an accelerator, the CPU is split into that many."""
    jax.config.update("jax_num_cpu_devices", num_ranks)
    jax.config.update("jax_default_matmul_precision", "highest")
    if jax.device_count() < num_ranks:
        sys.exit(f"--ranks is {num_ranks}, but JAX has {jax.device_count()} devices")
    return Mesh(np.array(jax.devices()[:num_ranks]), AXIS)
