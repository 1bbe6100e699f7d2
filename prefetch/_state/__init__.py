"""Positions: cursors, histories, keyed draws, and the saved format of docs/resume.md."""
