"""Measuring a port of the reference, from its value and its gradients on designed cases."""
