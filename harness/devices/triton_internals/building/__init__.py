"""Asking a vendor's compiler about a launch, which needs no GPU."""
