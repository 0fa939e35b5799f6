"""Repro scripts for aten's operators, short enough to paste into a library's issue tracker."""
