"""The front ends for other graders' problem files, whose cases stay inside a stated domain."""
