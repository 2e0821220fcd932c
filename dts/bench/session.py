"""Takes the samples of a group of rows, and reduces them to results."""

import contextlib
import itertools
import statistics
from dataclasses import dataclass, field
from typing import Iterator, Mapping, Optional

from framework.lab import Lab, Unavailable
from framework.tree import Tree

from .beds import Bed, Link
from .probes import Probe, Sample, Trial
from .table import Figure, Row


def _failed(errors: list[Exception]) -> bool:
    return any(not isinstance(error, Unavailable) for error in errors)


def _median(samples: list[float]) -> Optional[float]:
    return statistics.median(samples) if samples else None


@dataclass(frozen=True)
class Result:
    """uroce beside its peer."""
    row: Row
    ours: Optional[float]
    peer: Optional[float]
    verified: bool
    errors: list[Exception]

    @property
    def ratio(self) -> Optional[float]:
        return self.row.ratio(self.ours, self.peer)

    @property
    def verdict(self) -> str:
        if self.errors or self.ours is None:
            return "FAILED" if _failed(self.errors) else "skipped"
        if self.row.target is None:
            return ""
        met = (self.ratio or 0) >= self.row.target if self.row.peer else self.ours < self.row.target
        return "met" if met else "missed"


@dataclass(frozen=True)
class Comparison:
    """The samples of uroce's own figure, from this build and from another."""
    row: Row
    ours: list[float]
    theirs: list[float]
    errors: list[Exception]

    @property
    def medians(self) -> tuple[Optional[float], Optional[float]]:
        return _median(self.ours), _median(self.theirs)

    @property
    def ratio(self) -> Optional[float]:
        return self.row.ratio(*self.medians)

    @property
    def verdict(self) -> str:
        return "FAILED" if _failed(self.errors) else "skipped" if self.errors else ""


@dataclass
class _Record:
    samples: list[Sample] = field(default_factory=list)
    verified: bool = False
    error: Optional[Exception] = None

    def values(self, figure: Figure) -> list[float]:
        return [] if self.error else [figure.scale * sample[figure.name] for sample in self.samples]


@dataclass(frozen=True)
class Session:
    tree: Tree
    rounds: int
    seconds: float
    verbs_check: str
    # Beds to use in place of those that the probes name.
    substitutes: Mapping[Bed, Bed]

    def run(self, rows: list[Row]) -> list[Result]:
        [records] = self._take([probe for row in rows for probe in row.probes], [self.tree])

        def median(figure: Optional[Figure]) -> Optional[float]:
            return _median(records[figure.probe].values(figure)) if figure else None

        return [Result(row, median(row.ours), median(row.peer), records[row.ours.probe].verified,
                       [error for probe in row.probes if (error := records[probe].error)])
                for row in rows]

    def compare(self, rows: list[Row], other: Tree) -> list[Comparison]:
        builds = self._take([row.ours.probe for row in rows], [self.tree, other])
        comparisons = []
        for row in rows:
            ours, theirs = (records[row.ours.probe] for records in builds)
            comparisons.append(Comparison(row, ours.values(row.ours), theirs.values(row.ours),
                                          [side.error for side in (ours, theirs) if side.error]))
        return comparisons

    def _take(self, probes: list[Probe], trees: list[Tree]) -> list[dict[Probe, _Record]]:
        """Each round samples every probe once on each tree, so that a change in the machine's
        pace hits them all. The trees take turns to go first."""
        builds = [{probe: _Record() for probe in probes} for _ in trees]
        with contextlib.ExitStack() as stack:
            turns = [(records, stack.enter_context(contextlib.closing(_Beds(tree))))
                     for records, tree in zip(builds, trees)]
            for _ in range(self.rounds):
                for probe, (records, beds) in itertools.product(builds[0], turns):
                    if not records[probe].error:
                        self._sample(probe, records[probe], beds)
                turns.reverse()
        return builds

    def _sample(self, probe: Probe, record: _Record, beds: "_Beds") -> None:
        try:
            with beds.use(self.substitutes.get(probe.bed, probe.bed)) as (lab, link):
                trial = Trial(lab, link, self.seconds, self.verbs_check)
                if not record.samples:
                    record.verified = probe.verify(trial)
                record.samples.append(probe.measure(trial))
        except (Unavailable, AssertionError, RuntimeError, OSError) as error:
            record.error = error


class _Beds:
    """Builds each bed when it is first used, and keeps it while that harms nothing."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._kept: dict[Bed, tuple[Lab, Link]] = {}

    @contextlib.contextmanager
    def use(self, bed: Bed) -> Iterator[tuple[Lab, Link]]:
        lab, link = self._kept.pop(bed, None) or (Lab(self._tree), None)
        try:
            link = link or bed.build(lab)
            yield lab, link
            if not bed.spins:
                self._kept[bed] = lab, link
        finally:
            if bed not in self._kept:
                lab.close()

    def close(self) -> None:
        for lab, _ in self._kept.values():
            lab.close()
