"""The mathematics that PaLM is made of, in plain PyTorch."""
