"""Worker processes: the parent's side, the worker's, and what passes between them."""
