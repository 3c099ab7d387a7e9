"""Reads what users feed to a model: pictures, sound, arrays and class labels."""
