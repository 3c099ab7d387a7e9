"""Finding, reading, hashing and safely writing files.

A user's file is read into private memory, and never mapped. A mapping changes with its file, ends the process if the
file is truncated, and keeps it locked on Windows.
"""
