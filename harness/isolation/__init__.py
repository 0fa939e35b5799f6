"""Running users' code without harm: child processes, time limits and a scratch home folder."""
