"""The parts that PaLM is made of."""
