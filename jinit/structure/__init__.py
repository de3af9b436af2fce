"""`model -> layers`. `docs/architecture.md` follows one model through these folders, in order:

weights   which values are signals, and how each weight is computed from its leaves
patterns  the groups of primitives that are an activation, a norm or a layer
nodes     those groups as one small graph, with constant factors on its edges
passes    residuals, attention, recurrence and roles, read off that graph
"""
