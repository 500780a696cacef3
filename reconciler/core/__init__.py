"""What a container should have. Pure: values in, values out. `decision.decide` is the way in."""
