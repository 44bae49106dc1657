"""The variational autoencoder in NumPy, every gradient derived by hand."""

__version__ = "0.1.0"
