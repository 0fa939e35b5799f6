"""Cases: what they are, the values and layouts that they stand for, and how they are drawn."""
