"""From files to batches, in NumPy: reader -> decoded-once cache -> data set -> sampler."""
