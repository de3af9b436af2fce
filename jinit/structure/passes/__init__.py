"""Facts that follow from the graph of layers. Each pass returns its own, and changes nothing."""
