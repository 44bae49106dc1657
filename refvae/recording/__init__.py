"""Recording someone's PyTorch or JAX code as a graph, and running parts of that graph again."""
