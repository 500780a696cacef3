"""Benchmarks against the real kernel, systemd and Docker, each in a throwaway rig.

    sudo tests/bench/run [CASE...] [--quick] [--packaged] [--json FILE] [--profile FOLDER]

Each module in cases/ gives its method. What is timed runs inside the rig, in guest/, and shares no code
with the reconciler. Unless a case says otherwise, prevention is off and the daemon runs at its unit's nice
level. "Released" is the first release's code, taken from git and run in the same rig. Ratios compare
figures of one run. Percentiles are by nearest rank, and no sample is discarded.

The exit status is 0 when every target is met, 1 when one is missed, and 2 when a case could not run.
"""
