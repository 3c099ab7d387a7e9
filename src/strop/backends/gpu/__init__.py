"""The GPU back end: it turns a schedule into compute shaders."""
