"""What runs inside the rig, where it is copied. It imports nothing of the reconciler or of the tests."""

# Seconds from a repair to the next wipe. Much less would be a fight, in which the daemon backs off.
GAP = 0.04
