"""Measuring a recorded step. `measure.py` is the place to start."""
