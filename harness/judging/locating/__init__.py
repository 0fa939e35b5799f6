"""From a fault to its line, in the interpreter."""
