"""Every call that places data on a device or talks to another host."""
