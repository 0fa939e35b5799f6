"""The code that runs inside a solution's process. `orders.py` has its loop."""
