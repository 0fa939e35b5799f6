"""What a worker can be asked, and the process that answers."""
