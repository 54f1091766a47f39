"""Workloads and questions for a physical card, with which to check the simulated one.

`read.py` runs one workload of `keras_models.py`, `jax_programs.py` or `torch_programs.py` and
prints its real peak. `tfmem run` of the same file and name gives the range that the peak should lie
in. For Keras's models, set KERAS_BACKEND=jax for both. `libraries.py` prints the sizes that
NVIDIA's libraries ask for, which the simulated card has to assume. The files named for the H200
hold what they printed on one, and docs/h200.md says how it was set up.
"""
