"""Takes the samples of a group of rows, and reduces them to results."""

import contextlib
import statistics
from dataclasses import dataclass, field
from typing import Iterator, Mapping, Optional

from framework.lab import Lab, Unavailable
from framework.tree import Tree

from .beds import Bed, Link
from .probes import Probe, Sample, Trial
from .table import Figure, Row


@dataclass(frozen=True)
class Result:
    row: Row
    ours: Optional[float]
    peer: Optional[float]
    verified: bool
    errors: list[Exception]

    @property
    def failed(self) -> bool:
        return any(not isinstance(error, Unavailable) for error in self.errors)

    @property
    def ratio(self) -> Optional[float]:
        """How many times better than the peer."""
        if not self.ours or not self.peer:
            return None
        return self.ours / self.peer if self.row.more_is_better else self.peer / self.ours

    @property
    def verdict(self) -> str:
        if self.errors or self.ours is None:
            return "FAILED" if self.failed else "skipped"
        if self.row.target is None:
            return ""
        met = (self.ratio or 0) >= self.row.target if self.row.peer else self.ours < self.row.target
        return "met" if met else "missed"


@dataclass
class _Record:
    samples: list[Sample] = field(default_factory=list)
    verified: bool = False
    error: Optional[Exception] = None


@dataclass(frozen=True)
class Session:
    tree: Tree
    rounds: int
    seconds: float
    verbs_check: str
    # Beds to use in place of those that the probes name.
    substitutes: Mapping[Bed, Bed]

    def run(self, rows: list[Row]) -> list[Result]:
        """Each round samples every probe once, so a change in the machine's pace hits them all."""
        records = {probe: _Record() for row in rows for probe in row.probes}
        with contextlib.closing(_Beds(self.tree)) as beds:
            for _ in range(self.rounds):
                for probe, record in records.items():
                    if not record.error:
                        self._sample(probe, record, beds)

        def median(figure: Optional[Figure]) -> Optional[float]:
            if not figure or records[figure.probe].error:
                return None
            samples = records[figure.probe].samples
            return figure.scale * statistics.median(sample[figure.name] for sample in samples)

        return [Result(row, median(row.ours), median(row.peer), records[row.ours.probe].verified,
                       [error for probe in row.probes if (error := records[probe].error)])
                for row in rows]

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
