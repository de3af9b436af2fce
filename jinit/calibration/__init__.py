"""`(network, params, data) -> params`: starts that are set from data."""
