"""The back ends that the primitives lower to, and the choice between them."""
