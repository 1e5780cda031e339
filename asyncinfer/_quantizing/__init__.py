"""Choosing what of a model to quantise, under a bound on the error. ORT's tools do the rest."""
