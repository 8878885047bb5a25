"""Decoding one token after another: on Triton kernels, as a graph of the model's own code, or on a CPU."""
