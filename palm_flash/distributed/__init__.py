"""Training on several processes: how they meet, sliced tensors, sharded initialisation and context parallelism."""
