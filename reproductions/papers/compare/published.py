"""The methods' published mAP, each on its own detector. All are taken from the two papers' tables."""

from typing import NamedTuple

from reproductions.papers.dapro import tables as dapro
from reproductions.papers.rpa import tables as rpa
from reproductions.tables import MEAN, Scenario, Table


class Source(NamedTuple):
    """A paper that prints a method's numbers."""

    paper: str
    tables: tuple[Table, ...]
    row: str


class Published(NamedTuple):
    """A method's mAP in one scenario, and where it is printed."""

    value: float
    source: str


SOURCES = {
    "da-faster": (Source("RPA", rpa.TABLES, "DAF"), Source("DA-Pro", dapro.TABLES, "DA-Faster")),
    "swda": (Source("RPA", rpa.TABLES, "SWDA"),),
    "adaptive-teacher": (Source("DA-Pro", dapro.TABLES, "AT"),),
    "rpa": (Source("RPA", rpa.TABLES, rpa.FINAL),),
    "dapro": (Source("DA-Pro", dapro.TABLES, "DA-Pro"),),
}


def published_mean(method: str, scenario: Scenario) -> Published | None:
    """The method's published mAP, from the first of its sources that has this scenario."""
    for source in SOURCES.get(method, ()):
        for table in source.tables:
            for row in table.rows:
                value = table.published(row).get((scenario.name, MEAN))
                if row.name == source.row and value is not None:
                    return Published(value, f"Table {table.number} of the {source.paper} paper")
    return None
