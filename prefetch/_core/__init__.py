"""What stages are described with: traits, cursors, histories and keyed draws."""
