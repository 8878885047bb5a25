"""The run folder: what a run may write there, its checkpoints and logs, and comparing runs."""
