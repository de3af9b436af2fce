"""`(network, params, batch) -> report`: what is wrong with a start, and what fixes it."""
