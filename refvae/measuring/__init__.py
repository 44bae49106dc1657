"""Measuring someone's VAE: a recorded step, a port of the reference, or one step's arrays. Each gives `Measurements`."""
