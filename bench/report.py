"""From the samples of bench.peers to medians, ratios, tables and the plot. It also runs alone, on a peers.json."""

import contextlib
import json
import statistics
import sys
from pathlib import Path
from typing import NamedTuple

import matplotlib.figure


class Target(NamedTuple):
    race: str
    measure: str
    ours: str
    peer: str
    limit: float  # Of our median over the peer's.
    kind: str = "at most"


LINK = "raw bytes over link speed"
TARGETS = [
    Target("distilgpt2", "lost", "sidecar", "DCP default", 0.2),
    Target("distilgpt2", "lost", "sidecar", "DCP tuned", 0.6),
    Target("distilgpt2", "lost", "thread", "DCP default", 0.4),
    Target("distilgpt2", "blocks", "thread", "DCP default", 0.07),
    Target("distilgpt2", "blocks", "thread", "DCP tuned", 0.35),
    Target("distilgpt2", "blocks", "sidecar, overlap all", "DCP tuned", 0.1),
    Target("small", "blocks", "thread", "DCP default", 0.15),
    Target("distilgpt2", "durable", "thread", "DCP tuned", 0.6),
    Target("distilgpt2", "durable", "thread", "DCP zstd", 0.25),
    Target("distilgpt2", "durable", "thread, no compression", "limits", 1.2),
    Target("distilgpt2, S3", "durable", "thread", LINK, 0.88),
    Target("SmolLM2, S3", "durable", "thread", LINK, 0.72),
    Target("distilgpt2", "load", "thread", "DCP default", 0.5),
    Target("distilgpt2", "load", "thread", "safetensors", 1.0),
    Target("reshard", "load", "thread", "DCP default", 1.0),
    *(
        target
        for race in ("codec, fp32", "codec, bf16")
        for target in (
            Target(race, "encode", "streamckpt", "ZipNN", 2, "at least"),
            Target(race, "decode", "streamckpt", "ZipNN", 1, "at least"),
            Target(race, "size", "streamckpt", "ZipNN", 0.007, "more by at most"),
        )
    ),
]
# The heading, the factor and the decimals of each measure.
COLUMNS = {
    "lost": ("Training time lost (ms)", 1e3, 0),
    "first lost": ("First save: lost (ms)", 1e3, 0),
    "stalled": ("Of that, stalled (ms)", 1e3, 0),
    "blocks": ("Blocks (ms)", 1e3, 0),
    "first step": ("First step (ms)", 1e3, 0),
    "first blocks": ("First save: blocks (ms)", 1e3, 0),
    "durable": ("Until durable (ms)", 1e3, 0),
    "first durable": ("First save: until durable (ms)", 1e3, 0),
    "load": ("Load (ms)", 1e3, 0),
    "warm load": ("Load again (ms)", 1e3, 0),
    "read over needed": ("Bytes read over needed", 1, 2),
    "encode": ("Encode (GB/s)", 1, 2),
    "decode": ("Decode (GB/s)", 1, 2),
    "first size": ("First save: size", 1, 3),
    "size": ("Size", 1, 3),
}


def _spread(values):
    low, median, high = statistics.quantiles(values, method="inclusive") if len(values) > 1 else values * 3
    return {"median": round(median, 5), "quartiles": [round(low, 5), round(high, 5)], "count": len(values)}


def _judge(target, figures, rate):
    race = figures[target.race]
    ours = race[target.ours][target.measure]["median"]
    if target.peer == LINK:
        peer = race["limits"]["bytes"]["median"] / rate
    else:
        peer = race[target.peer][target.measure]["median"]
    value = ours - peer if target.kind == "more by at most" else ours / peer
    met = value >= target.limit if target.kind == "at least" else value <= target.limit
    return target._asdict() | {"value": round(value, 4), "met": met and peer > 0}


def summarize(results):
    figures = {
        race: {name: {m: _spread(v) for m, v in measures.items() if v} for name, measures in contenders.items()}
        for race, contenders in results["samples"].items()
    }
    targets = []
    for target in TARGETS:
        with contextlib.suppress(KeyError):  # It was not run.
            targets.append(_judge(target, figures, results["machine"]["link rate"]))
    return results | {"figures": figures, "targets": targets}


def _table(heads, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in [heads, ["---"] * len(heads), *rows])


def _cell(measure, figure):
    if figure is None:
        return ""
    _, factor, decimals = COLUMNS[measure]
    median, low, high = (f"{value * factor:,.{decimals}f}" for value in (figure["median"], *figure["quartiles"]))
    return median if low == high else f"{median} ({low} to {high})"


def tables(results):
    parts = ["Medians, with the quartiles in brackets."]
    for race, contenders in results["figures"].items():
        measures = [measure for measure in COLUMNS if any(measure in each for each in contenders.values())]
        rows = [[name, *(_cell(m, figures.get(m)) for m in measures)] for name, figures in contenders.items()]
        parts.append(_table([race, *(COLUMNS[measure][0] for measure in measures)], rows))
    rows = [
        [
            *(each["race"], each["measure"], each["ours"], each["peer"], f"{each['value']:.3g}"),
            *(f"{each['kind']} {each['limit']:g}", "met" if each["met"] else "**missed**"),
        ]
        for each in results["targets"]
    ]
    return "\n\n".join([*parts, _table(["Race", "Measure", "Ours", "Over", "Result", "Target", ""], rows)]) + "\n"


def plot(results, path):
    race, machine = results["figures"].get("distilgpt2", {}), results["machine"]
    lost = {name: figures["lost"] for name, figures in race.items() if "lost" in figures and name != "no save"}
    names = sorted(lost, key=lambda name: -lost[name]["median"])
    ours = [name.startswith(("thread", "sidecar")) for name in names]
    figure = matplotlib.figure.Figure((8, 4), layout="constrained")
    axes = figure.subplots()
    for row, (name, own) in enumerate(zip(names, ours, strict=True)):
        median, (low, high) = lost[name]["median"], lost[name]["quartiles"]
        axes.barh(row, median, color="#1f6feb" if own else "#b6bcc4", xerr=[[median - low], [high - median]])
        axes.annotate(f"{median:.2f} s", (max(high, 0), row), (4, 0), textcoords="offset points", va="center")
    axes.set_yticks(range(len(names)), [f"streamckpt, {n}" if own else n for n, own in zip(names, ours, strict=True)])
    setting = f"launch-bound loop, {machine['gpu'] or 'no GPU'}, {machine['cores']} cores"
    axes.set_title(f"Training time lost to a 1 GB checkpoint\n{setting}")
    axes.set_xlabel("seconds: median and quartiles")
    axes.margins(x=0.12)
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(path, metadata={"Date": None})


def write(path):
    """Writes the tables and the plot beside the JSON. Returns whether all targets were met."""
    results = summarize(json.loads(path.read_text()))
    path.with_suffix(".md").write_text(text := tables(results))
    plot(results, path.with_suffix(".svg"))
    print(text)
    return all(target["met"] for target in results["targets"])


if __name__ == "__main__":
    write(Path(sys.argv[1]))
