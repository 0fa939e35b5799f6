"""What serving and training rely on beyond the values of one call, such as determinism."""
