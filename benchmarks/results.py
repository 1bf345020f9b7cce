"""What a run of `throughput.py` has measured, as JSON, as tables and as a plot."""

import itertools
import json
import statistics
from dataclasses import asdict, dataclass, field

import turns
from matplotlib.figure import Figure

EXACT, INT8, SPECULATION, BASELINE = "Default", "int8", "Speculation", "Baseline"
BASE_ONLY = "Base only"  # a workload's title
LIMITS = {EXACT: "Limit", INT8: "Limit in integers"}  # the label of each one's limit


@dataclass
class Results:
    """Those of one model. A label names a server, or one of the `LIMITS`."""

    title: str
    rounds: dict = field(default_factory=dict)  # by workload; a round has a rate for each label
    kernels: dict = field(default_factory=dict)  # these three are by label
    distances: dict = field(default_factory=dict)
    start_seconds: dict = field(default_factory=dict)
    speeds: list = field(default_factory=list)  # the machine's, after each round

    def labels(self):
        found = dict.fromkeys(itertools.chain(*itertools.chain(*self.rounds.values())))
        return sorted(found, key=lambda label: label in LIMITS.values())

    def rates(self, workload, label):
        return [one[label] for one in self.rounds[workload] if label in one]

    def markdown(self):
        parts = [f"## {self.title}", self._rates(), self._ratios()]
        parts.append("\n".join(f"- {label}: {name}" for label, name in self.kernels.items()))
        units = ("GFLOP/s", "GOP/s in int8", "GB/s read")
        for unit, rates in zip(units, zip(*self.speeds, strict=True), strict=False):
            parts[-1] += f"\n- {unit}: {min(rates) / 1e9:.0f} to {max(rates) / 1e9:.0f}"
        return "\n\n".join(parts) + "\n"

    def _rates(self):
        def cell(rates):
            if len(rates) < 2:
                return f"{rates[0]:.1f}" if rates else ""
            return f"{statistics.median(rates):.1f} ({min(rates):.0f} to {max(rates):.0f})"

        rows = [
            [
                label,
                *(cell(self.rates(workload, label)) for workload in self.rounds),
                f"{self.distances[label]:.2g}" if label in self.distances else "",
                f"{self.start_seconds[label]:.1f}" if label in self.start_seconds else "",
            ]
            for label in self.labels()
        ]
        heads = ["Output tokens a second", *self.rounds, "Distance from PEFT", "Seconds to start"]
        return _table(heads, rows)

    def _ratios(self):
        """Our options over the default, and then the default and int8 over peers and limits."""
        labels = self.labels()
        ours = (EXACT, INT8, SPECULATION, BASELINE)
        peers = [label for label in labels if label not in (*ours, *LIMITS.values())]
        pairs = [(INT8, EXACT), (SPECULATION, EXACT), (EXACT, BASELINE)]
        pairs += [(label, other) for label, most in LIMITS.items() for other in (*peers, most)]
        rows = [
            [f"{over} over {under}", *(turns.ratio(r, over, under) for r in self.rounds.values())]
            for over, under in pairs
            if over in labels and under in labels
        ]
        rates = {title: self.rates(title, EXACT) for title in self.rounds}
        if len(rates) > 1 and (base := rates.get(BASE_ONLY)):  # these rounds do not share a drift
            shares = (statistics.median(one) / statistics.median(base) for one in rates.values())
            rows.append([f"{EXACT} over its base-only rate", *(f"{s:.2f}" for s in shares)])
        return _table(["Ratio ± standard error", *self.rounds], rows)

    def plot(self, path):
        labels, workloads = [n for n in self.labels() if n not in LIMITS.values()], [*self.rounds]
        figure = Figure((11, 3.6), layout="constrained")
        axes, width = figure.subplots(), 0.8 / len(labels)
        for number, label in enumerate(labels):
            rates = [self.rates(workload, label) for workload in workloads]
            bars = {i: statistics.median(some) for i, some in enumerate(rates) if some}
            places = [i - 0.4 + (number + 0.5) * width for i in bars]
            drawn = axes.bar(places, list(bars.values()), width, label=label)
            axes.bar_label(drawn, fmt="%.0f", fontsize="x-small")
        limits = [statistics.median(self.rates(one, LIMITS[EXACT])) for one in workloads]
        ends = [[i + side for i in range(len(limits))] for side in (-0.4, 0.4)]
        axes.hlines(limits, *ends, "grey", "dashed", label="The default's limit")
        axes.set(xticks=range(len(limits)), xticklabels=workloads, ylabel="Output tokens a second")
        figure.legend(frameon=False, loc="outside right upper")
        figure.savefig(path)


def save(parts, path):
    """Writes the tables and every round's figures beside `path`, as .md and .json."""
    path.with_suffix(".md").write_text("\n".join(part.markdown() for part in parts), "utf-8")
    path.with_suffix(".json").write_text(json.dumps([*map(asdict, parts)], indent=1))


def _table(heads, rows):
    """Leaves out the columns that are empty."""
    kept = [any(row[i] for row in rows) for i in range(len(heads))]
    lines = (itertools.compress(cells, kept) for cells in (heads, ["---"] * len(heads), *rows))
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
