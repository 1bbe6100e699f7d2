"""What passes between a process and its workers, and how."""
