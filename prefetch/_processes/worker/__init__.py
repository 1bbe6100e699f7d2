"""The worker's side: the template, and the loop that serves the parent's requests."""
