"""Figures, their targets, and the table."""

import math
from dataclasses import dataclass, field, replace


@dataclass(frozen=True)
class Figure:
    name: str
    value: float
    unit: str = ""
    ratio: float | None = None
    ratio_to: str = ""
    target: str = ""
    met: bool | None = None
    samples: list = field(default_factory=list)

    def against(self, other, name):
        return replace(self, ratio=self.value / other.value, ratio_to=name)

    def at_most(self, limit):
        return replace(self, target=f"<= {limit:g} {self.unit}".strip(), met=self.value <= limit)

    def at_most_times(self, factor, other, name, plus=0):
        target = f"<= {factor}x" + (f" + {plus} {self.unit}" if plus else "")
        return replace(
            self.against(other, name), target=target, met=self.value <= factor * other.value + plus
        )


def percentile(samples, rank):
    return sorted(samples)[math.ceil(len(samples) * rank / 100) - 1]


def median(name, samples, unit="ms"):
    return Figure(f"{name}, median of {len(samples)}", percentile(samples, 50), unit, samples=samples)


def p99(name, samples):
    return Figure(f"{name}, 99th percentile", percentile(samples, 99), "ms")


def worst(name, samples):
    return Figure(f"{name}, worst", max(samples), "ms")


def _number(value):
    return f"{value:,.0f}" if isinstance(value, int) or abs(value) >= 100 else f"{value:.3g}"


def table(cases):
    """As Markdown, which also reads well in a terminal."""
    rows = [("Case", "Measure", "Figure", "Ratio", "Target", "Met")]
    for case, figures in cases.items():
        for figure in figures:
            value = f"{_number(figure.value)} {figure.unit}".strip()
            ratio = "" if figure.ratio is None else f"{_number(figure.ratio)}x {figure.ratio_to}"
            met = {True: "yes", False: "NO", None: ""}[figure.met]
            rows.append((case, figure.name, value, ratio, figure.target, met))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)
