"""What passes between the parent and a worker. Each module has both ends of one subject."""
