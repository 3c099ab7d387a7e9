"""`strop serve`: OpenAI's protocol, over a scheduler that batches concurrent requests."""
