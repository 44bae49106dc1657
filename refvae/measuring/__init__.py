"""Turning the user's code into the frozen numbers of `judging.measurements`. Nothing here gives a verdict."""
