"""The part `likelihood`."""
