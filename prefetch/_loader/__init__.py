"""`DataLoader`: a plan of indices, a fetcher and a batch assembler."""
