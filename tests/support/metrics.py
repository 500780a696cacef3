"""The daemon's metrics, as Prometheus's own parser reads them."""

from prometheus_client.parser import text_string_to_metric_families

from .crashes import assert_no_crash
from .waiting import wait_until

PREFIX = "gpu_cgroup_"


def parse(page):
    return [sample for family in text_string_to_metric_families(page) for sample in family.samples]


class Metrics:
    """A subclass gives request(route), which returns the status and the body of the daemon's answer."""

    wait_until = staticmethod(wait_until)
    expected_crash = None

    def get(self, route):
        status, body = self.request(route)
        assert status == 200, f"{route} answered {status}"
        return body

    def scrape(self):
        page = self.get("/metrics")
        if not self.expected_crash:  # the counter does not tell which one it was
            assert_no_crash(page)
        return page

    def samples(self):
        return parse(self.scrape())

    def metric(self, name, /, **labels):
        """The sum of the gpu_cgroup_`name` series that have these labels, or None if there is none.

        The labels may also be in the name, as in `source_up{source="docker"}`.
        """
        [wanted] = parse(f"{PREFIX}{name} 0")
        labels |= wanted.labels
        # Parsing is slow, and a large node's page is long.
        starts = (wanted.name + " ", wanted.name + "{")
        lines = "\n".join(line for line in self.scrape().split("\n") if line.startswith(starts))
        values = [sample.value for sample in parse(lines) if labels.items() <= sample.labels.items()]
        return sum(values) if values else None

    def repairs(self, result="repaired"):
        return self.metric("repairs_total", result=result)

    def wait_for(self, name, value, **labels):
        self.wait_until(
            lambda: self.metric(name, **labels) == value,
            lambda: f"{name}{labels or ''} to be {value}; it is {self.metric(name, **labels)}",
        )

    def wait_for_repairs(self, count):
        self.wait_until(lambda: self.repairs() >= count, f"{count} repairs")
