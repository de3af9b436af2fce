"""The groups of primitives that are an activation, a norm, or a layer with its bias."""
