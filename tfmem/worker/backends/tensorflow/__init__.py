"""Measuring on TensorFlow."""
