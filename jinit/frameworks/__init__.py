"""Linen modules, NNX modules and functions, each as one pure function of a tree of arrays."""
