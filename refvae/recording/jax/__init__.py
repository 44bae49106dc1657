"""Recording a JAX step. Importing this folder's modules imports JAX."""
