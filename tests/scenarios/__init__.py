"""Scenarios that are written once and run on every rig. tests/qemu/test_scenarios.py takes them to the guest.

A scenario uses only its `site`, and what tests/support gives every container, daemon and report:

    site.gpu_container()     a healthy container with one GPU, and the set of its devices
    site.plain_container()   one with no GPU
    site.wipes               functions of a container, each a different way for it to lose its GPU
    site.once(**settings)    the report of one pass
    site.start(**settings)   a daemon that has finished its first pass, and will not sweep again
"""
