"""The fused block, the one-sweep loss and the fast Muon step, with the Triton kernels that they launch."""
