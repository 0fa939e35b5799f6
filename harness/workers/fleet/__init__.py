"""Where workers run: on this machine's cards, or on the nodes of a Ray cluster."""
