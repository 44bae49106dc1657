"""The parts `sample` and `kl`."""
