"""Pure functions on one batch: leaves, padding, sharding and collation."""
