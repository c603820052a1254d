"""The pipeline: resolve the config, train the labeller, label the data set, train the model, evaluate it."""
