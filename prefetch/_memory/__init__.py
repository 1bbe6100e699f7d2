"""Where batches are written: buffers, their pool, and files that processes share."""
