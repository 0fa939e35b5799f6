"""The `harness` command. `app` only parses flags; each command imports what it needs."""
