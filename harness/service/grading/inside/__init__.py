"""The code that runs inside a solution's process. `request_server.py` has its main loop."""
