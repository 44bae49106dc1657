"""Judging a recorded training step, whatever framework ran it. `judge.py` is the place to start reading."""
