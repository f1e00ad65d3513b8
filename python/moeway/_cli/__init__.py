"""The commands of `python -m moeway`."""
