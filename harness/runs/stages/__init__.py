"""The stages that commands are made of, such as the check and the latency sweep."""
