"""Measurements against peers. Run each from the repository's root with `python -m`."""
