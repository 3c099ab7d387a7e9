"""The CPU back end. `compiler.py` is the way in."""
