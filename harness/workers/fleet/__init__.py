"""Where workers run: on this machine's GPUs, or on the nodes of a Ray cluster."""
