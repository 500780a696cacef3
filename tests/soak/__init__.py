"""The soak: the daemon on busy nodes for an hour. Run it with `sudo tests/soak/run`.

Three rigs run side by side: cgroup v2 with prevention, cgroup v2 with repair alone, and cgroup v1 with
runc rc93. On each, a few containers last for the whole run, while others come and go among reloads,
updates, engine restarts and SIGHUPs. A seed fixes the choices, but not the timing.

In the first third the daemon is also killed at random moments. After that one daemon lives to the end,
because a restart would hide a leak.

    workloads.py   the kinds of container, and the devices that each is given
    actions.py     what happens to a node
    service.py     starts, signals and kills the daemon
    node.py        a node's containers, and the checks of what they can open
    readings.py    what must stay flat
    schedule.py    the order of it all
"""
