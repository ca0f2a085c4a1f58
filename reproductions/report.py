"""results.json as tables for the terminal."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from daod.commands.running import table
from reproductions.tables import MEAN, Paper

Record = Mapping[str, Any]


def _any_measured(cells: Sequence[Record]) -> bool:
    return any(cell["measured"] is not None for cell in cells)


def _block(paper: Paper, cells: Sequence[Record], claims: Sequence[Record]) -> Iterator[str]:
    means = [cell for cell in cells if cell["column"] == MEAN]
    extras = {"spread": "± over seeds", "ap50_soft_nms": "With soft-NMS", "proposal_recall": "Proposal recall"}
    extras |= {"ap50": "All-point"} if paper.eleven_point else {"ap50_voc07": "11-point"}
    extras = {key: title for key, title in extras.items() if any(cell.get(key) is not None for cell in means)}
    rows = [
        [cell["row"], cell["published"], cell["measured"], cell["status"], *map(cell.get, extras)] for cell in means
    ]
    yield table(rows, ["Row", "Published", "Measured", "Status", *extras.values()])

    if by_class := [cell for cell in cells if cell["column"] != MEAN and cell["measured"] is not None]:
        grouped = [(name, list(group)) for name, group in itertools.groupby(by_class, lambda cell: cell["row"])]
        rows = [
            [name, kind, *(cell[kind] for cell in group)]
            for name, group in grouped
            for kind in ("published", "measured")
        ]
        yield table(rows, ["Row", "", *(cell["column"] for cell in grouped[0][1])])
    reasons = [
        f"{cell['status']}: {cell['reason']}"
        for cell in means
        if cell["status"].startswith("not") and cell["published"]
    ]
    reasons += [f"departure: {text}" for cell in means for text in cell.get("departures", ())]
    if reasons:
        yield "\n".join(dict.fromkeys(reasons))
    if judged := [
        [claim["claim"], claim["gain"], *claim["interval"], claim["verdict"]] for claim in claims if claim["interval"]
    ]:
        yield table(judged, ["Claim", "Gain", "95% from", "to", "On this data"])


def terminal_report(paper: Paper, results: Record) -> str:
    """Beside measurements, a scenario that has none takes one line."""
    blocks, measured = [], _any_measured(results["cells"])
    for place in dict.fromkeys((cell["table"], cell["scenario"]) for cell in results["cells"]):
        cells, claims = (
            [one for one in results[kind] if (one["table"], one["scenario"]) == place] for kind in ("cells", "claims")
        )
        title, metric = (
            f"{paper.title}, Table {place[0]}, {place[1]}",
            "11-point" if paper.eleven_point else "all-point",
        )
        if measured and not _any_measured(cells):
            blocks.append(f"{title}: not run; {next(cell['reason'] for cell in cells if cell['status'] == 'not run')}")
        else:
            blocks += [f"{title}: {metric} mAP at IoU 0.5, in percent", *_block(paper, cells, claims)]
    return "\n\n".join(blocks)
