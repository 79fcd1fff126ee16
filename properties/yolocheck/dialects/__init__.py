"""Working out which dialect of the loss a piece of code computes."""
