"""`strop batch`: a model over many inputs, into Parquet. It is private, and most of it needs the `parquet` extra."""
