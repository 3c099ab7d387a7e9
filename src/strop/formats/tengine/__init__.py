"""Tengine's tmfile, version 2."""
