"""Measuring on JAX. Nothing here imports TensorFlow unless the model or the script does."""
