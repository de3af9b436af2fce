"""A jaxpr as a plain graph of primitives, and what can be done with one. It knows no layers."""
