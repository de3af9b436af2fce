"""Which values are signals, and how each weight is computed from its leaves."""
