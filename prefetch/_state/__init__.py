"""The saved form of a position. docs/resume.md describes it."""
