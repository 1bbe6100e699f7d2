"""The stages: each turns `(scope, cursor)` into an iterator of `(item, cursor)`."""
