"""What stored runs amount to: verdicts, coverage, and the tables that reports are made from."""
