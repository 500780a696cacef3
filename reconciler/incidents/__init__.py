"""Each loss of devices as an incident: when it was, what caused it, whom it hurt, and where it is stored."""
