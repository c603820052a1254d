"""A task turns a batch into network inputs, and outputs into named loss terms and counts."""
