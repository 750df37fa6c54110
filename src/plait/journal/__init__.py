"""What a run records, how its values are encoded, and the protocol of the stores that keep both."""
