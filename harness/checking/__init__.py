"""Only `replay`, under the name by which stored repro scripts import it."""
