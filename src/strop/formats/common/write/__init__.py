"""What the writers share. A format's `legalize` first brings a graph into the operators that a writer knows."""
