"""Runs stages: every thread and counter."""
