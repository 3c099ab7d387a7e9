"""The elementwise functions and the casts, written once for every back end's vectors."""
