"""Runs tasks on workers, and gives their results in order."""
