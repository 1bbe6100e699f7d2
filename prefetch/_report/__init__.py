"""Turns the counters into a report: where the time goes, and what to do about it."""
