"""Vendors: what is known of each (`facts`, no torch), and how its card is driven (`adapters`)."""
