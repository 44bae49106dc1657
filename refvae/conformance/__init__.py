"""Checking someone else's VAE against the reference, and naming the mistake."""
