import argparse
import secrets
import sys
import time

from .runner import PARSERS, Campaign

REPORT_INTERVAL = 300
SLICE = 0.05


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description="Fuzzes our parsers.")
    parser.add_argument("--seconds", type=float, required=True, help="in all, shared among the parsers")
    parser.add_argument("--seed", type=int, default=secrets.randbits(32))
    parser.add_argument("--only", choices=PARSERS, action="append", help="leave the other parsers out")
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    print(f"seed {options.seed}")

    campaigns = {Campaign(name, options.seed): 0.0 for name in options.only or PARSERS}
    start = reported = time.monotonic()
    while (now := time.monotonic()) < start + options.seconds:
        # Time is shared out, and not inputs, because a program costs a hundred times what a line does.
        campaign = min(campaigns, key=campaigns.get)
        while time.monotonic() < now + SLICE:
            if failure := campaign.step():
                print(failure)
        campaigns[campaign] += time.monotonic() - now
        if now > reported + REPORT_INTERVAL:
            reported = now
            print(f"after {now - start:.0f} s:", *campaigns, sep="\n  ")
    print(f"finished after {now - start:.0f} s:", *campaigns, sep="\n  ")
    return int(any(campaign.failures for campaign in campaigns))


sys.exit(main())
