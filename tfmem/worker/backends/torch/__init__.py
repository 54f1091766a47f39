"""PyTorch, by itself or under Keras 3."""
