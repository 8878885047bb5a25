"""Files in, tokens out, with NumPy alone.

`files` finds and unpacks what the user names, and `tables` reads its rows. From those, `corpus` makes text to pretrain
on, `records` and `examples` the data for tuning, and `questions` a benchmark. `order` picks the rows of each step.
"""
