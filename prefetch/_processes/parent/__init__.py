"""The parent's side: starts worker processes, gives them tasks and collects their results."""
