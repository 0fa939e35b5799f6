"""A check: choose the cases, have them judged, and turn the failures into findings."""
