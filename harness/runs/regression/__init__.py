"""Did anything change? The verdicts of `nightly`, of `--against`, and of two runs of one device."""
