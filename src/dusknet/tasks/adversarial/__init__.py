"""Training generators against discriminators, and running them."""
