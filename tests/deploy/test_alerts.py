"""The alert rules, by promtool."""

import re
from pathlib import Path

import pytest
import yaml

from .support import CHECKOUT, MONITORING, need, run

CASES = Path(__file__).with_name("alerts_test.yml")
RULES = [
    r for group in yaml.safe_load((MONITORING / "alerts.yml").read_text())["groups"] for r in group["rules"]
]


def test_the_rules_fire_when_they_should():
    need("promtool", "prometheus")
    assert "SUCCESS" in run("promtool", "test", "rules", CASES)


def test_the_scrape_config_is_valid_and_loads_the_rules():
    need("promtool", "prometheus")
    assert f"{len(RULES)} rules found" in run("promtool", "check", "config", MONITORING / "prometheus.yml")


def test_every_rule_is_shown_both_firing_and_silent():
    checks = [
        check for case in yaml.safe_load(CASES.read_text())["tests"] for check in case["alert_rule_test"]
    ]
    shown = {(check["alertname"], "exp_alerts" in check) for check in checks}
    assert shown == {(rule["alert"], firing) for rule in RULES for firing in (True, False)}


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule["alert"])
def test_the_rule_is_documented_and_has_a_runbook_section(rule):
    page, anchor = rule["annotations"]["runbook_url"].split("#")
    headings = re.findall(r"^#+ (.+)", (CHECKOUT / page).read_text(), re.MULTILINE)
    assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
    assert f"`{rule['alert']}`" in (CHECKOUT / "docs/monitoring.md").read_text()
