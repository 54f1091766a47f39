"""What Keras 3 and tf-keras share on every backend."""
