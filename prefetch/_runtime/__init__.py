"""Every thread, lock and counter."""
