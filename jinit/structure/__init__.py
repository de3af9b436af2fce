"""`model -> layers`: one analysis of the jaxpr, which recipes, calibration and diagnosis share."""
