"""From a launch to what a compiler says of it, with no card."""
