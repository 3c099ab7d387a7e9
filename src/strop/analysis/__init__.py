"""Compares, profiles, draws and describes models, and summarizes their outputs."""
