"""The trainer: state, step, optimizer, devices, checkpoints, logs and the loop."""
