"""Measuring an optimizer, from the points that it goes through."""
