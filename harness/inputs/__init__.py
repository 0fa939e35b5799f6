"""The values and layouts that a case stands for, and how cases are drawn."""
