"""Recording a PyTorch step. Importing this folder's modules imports PyTorch."""
