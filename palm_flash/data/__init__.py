"""Text in, tokens out: tokenizers, pretraining corpora and the records of human feedback. NumPy only."""
