"""Spaces, scaling, networks and maths: what every other part is built from."""
