"""Data sets, by name or from the files that people have."""

from refvae.data.source import load_data, open_data

__all__ = ["load_data", "open_data"]
