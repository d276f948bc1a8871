"""Functions of elements, written in primitives once for every back end."""
