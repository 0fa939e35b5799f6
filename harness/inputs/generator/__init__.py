"""The generator, which makes the fixed, the randomly drawn and the timed cases of any op."""
