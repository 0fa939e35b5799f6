"""`python -m harness`, for a checkout that is not installed."""

from .cli.app import main

main()
