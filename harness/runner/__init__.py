"""A job: plan its cases, have workers judge or time them, explain the failures, write the run."""
