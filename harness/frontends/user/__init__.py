"""Users' ops: a reference, and either an example call or a description of its inputs."""
