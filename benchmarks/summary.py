"""The table, the JSON file and the plot of a benchmark run, and its comparison with a saved one."""

import itertools
import statistics

from tabulate import tabulate

FORMAT = 1
NOISE = 0.75  # a ratio has fallen when it is below this share of the saved one


def by_work(records):
    return [(work, list(group)) for work, group in itertools.groupby(records, lambda record: record["work"])]


def table(records):
    rows = []
    for work, group in by_work(records):
        for one in group:
            times = 1e3 * one["seconds"], 1e3 * one["peer_seconds"], one["peer"], one["ratio"], one.get("target")
            memory = one.get("megabytes"), one.get("peer_megabytes")
            share = 100 * one["share_of_limit"] if "share_of_limit" in one else None
            rows.append(
                [
                    work,
                    one["case"] + " (paper)" * one.get("paper", False),
                    *times,
                    *memory,
                    share,
                    share and 100 * one["ratio"] / share,
                ]
            )
        if swept := [one["ratio"] for one in group if one.get("paper") is False]:
            rows.append(
                [
                    work,
                    "geometric mean of the sweep",
                    None,
                    None,
                    None,
                    statistics.geometric_mean(swept),
                    group[0]["target"],
                ]
            )
    headers = ["Work", "Case", "Ours, ms", "Peer, ms", "Peer", "Ratio", "Target", "Ours, MB", "Peer, MB", "% of limit"]
    headers += ["Ratio at the limit"]
    return tabulate(rows, headers, floatfmt=["", "", ".2f", ".2f", "", ".2f", "g", ".1f", ".1f", ".0f", ".2f"])


def plot(records, title, path):
    from matplotlib.figure import Figure

    figure = Figure((9, 0.5 * len(by_work(records)) + 1.5), layout="constrained")
    axes = figure.subplots()
    styles = {
        "a paper's shape": {"marker": "D", "color": "tab:red"},
        "another case": {"marker": "o", "color": "tab:blue", "alpha": 0.6},
        "target": {"marker": "|", "color": "black", "s": 300},
    }
    points = [("a paper's shape" if one.get("paper") else "another case", one["ratio"], one["work"]) for one in records]
    points += [("target", one["target"], one["work"]) for one in records if one.get("target")]
    axes.set_yticks(range(len(works := [work for work, _ in by_work(records)])), works)
    for label, style in styles.items():
        chosen = [(ratio, works.index(work)) for kind, ratio, work in points if kind == label]
        axes.scatter([x for x, _ in chosen], [y for _, y in chosen], label=label, **style)
    axes.axvline(1, color="grey")
    axes.set(xscale="log", xlabel="times as fast as the peer", title=title, ylim=(len(works) - 0.5, -0.5))
    axes.xaxis.set_major_formatter("{x:g}")
    figure.legend(loc="outside lower center", ncols=3)
    figure.savefig(path)


def fallen(records, saved):
    """A line for each ratio that is lower than in `saved`."""
    before = {(one["work"], one["case"]): one["ratio"] for one in saved["records"]}
    shared = [(one, before[key]) for one in records if (key := (one["work"], one["case"])) in before]
    if not shared:
        return ["the saved run has no case in common with this one"]
    return [
        f"{one['work']} {one['case']}: {was:.2f}x fell to {one['ratio']:.2f}x"
        for one, was in shared
        if one["ratio"] < NOISE * was
    ]
