"""What the `torch.compile` backend does to a graph, and the operators that it puts there."""
