"""`(network, recipe) -> plan -> parameters`."""
