"""Plain frozen records that every layer shares. None needs torch."""
