"""Comparing numbers that someone computed with the reference, whose stages are varied until it gives the same."""
