"""What serves devices, dtypes and other libraries' wrappers. None of it changes what the model computes."""
