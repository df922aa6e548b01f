"""The races as a table and as a plot."""

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure


def table(races, contestants):
    lines = [
        "| workload | peer | tokens/s: ours, its | wait, ms | in passes | speed | target |",
        "|---|---|---|---|---|---|---|",
    ]
    for race in races:
        rates = (np.median(np.divide(race.tokens[side], race.seconds[side])) for side in (0, 1))
        firsts = (f"{1000 * np.median(each):.0f}" if each else "-" for each in race.first_tokens)
        if race.by_gap:
            firsts = (f"{1000 * np.median(each):.0f}" for each in race.gaps)
        ratio, ratios = np.median(race.ratios), race.ratios
        target = (
            f"{race.target:g}{', missed' if ratio < race.target else ''}" if race.target else ""
        )
        speed = f"{ratio:.2f} ({ratios.min():.2f} to {ratios.max():.2f})"
        speed += f", {race.disputed} failed the check" if race.disputed else ""
        pairs = ", ".join(f"{each:.0f}" for each in rates), ", ".join(firsts)
        share = f"{np.median(race.in_passes):.0%}" if race.in_passes else "-"
        lines.append(f"| {' | '.join((race.name, race.peer, *pairs, share, speed, target))} |")
    lines += ["", "| server | from its start to a first token | peak memory |", "|---|---|---|"]
    for name, memory in contestants.peak_memory.items():
        if memory:
            seconds = contestants.first_token_seconds[name]
            lines.append(f"| {name} | {seconds:.1f} s | {memory / 1e6:.0f} MB |")
    return "\n".join(lines) + "\n"


def plot(races, path):
    figure = Figure((8, 0.3 * len(races) + 0.9), layout="constrained")
    axes = figure.subplots()
    for row, race in enumerate(races):
        ratio = np.median(race.ratios)
        axes.barh(row, ratio - 1, 0.6, left=1, color="#2f5bea" if ratio >= 1 else "#e8710a")
        axes.hlines(row, race.ratios.min(), race.ratios.max(), color="black", linewidth=1)
    axes.axvline(1, color="grey", linewidth=1)
    axes.set_xscale("log")
    axes.set_xticks(ticks := [0.5, 1, 2, 4, 8], [f"{each:g}x" for each in ticks])
    axes.minorticks_off()
    axes.set_yticks(range(len(races)), [f"{race.name}, against {race.peer}" for race in races])
    axes.invert_yaxis()
    axes.set_xlabel("the gateway's speed: median and range")
    axes.spines[["top", "right"]].set_visible(False)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})
