"""The graph of layers: a program, condensed so that each node does one thing to a signal."""
