"""Train a grid of starts, optimizers, learning rates and seeds."""
