"""What is known of each vendor (`facts`, torch-free), and how to drive its GPU (`adapters`)."""
