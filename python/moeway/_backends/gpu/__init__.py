"""The native back end on AMD GPUs."""
