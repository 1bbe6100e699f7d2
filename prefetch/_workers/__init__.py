"""Runs tasks on threads, and gives their results in order."""
