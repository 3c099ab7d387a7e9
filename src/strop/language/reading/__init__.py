"""Reads GGUF files and Hugging Face folders into an architecture, weights and a vocabulary."""
