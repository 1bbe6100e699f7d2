"""Positions: cursors, histories, seeds, and the saved format of docs/format.md."""
