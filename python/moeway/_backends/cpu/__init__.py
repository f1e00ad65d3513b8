"""The native back end on the CPU."""
