"""A model in memory."""

from dataclasses import dataclass

from shared.config.calibration import DiceCalibration
from shared.config.cohort import CohortStatistics
from shared.config.plan import Plan
from shared.mixtures.bank import MixtureBank
from shared.networks.segmenter import Segmenter


@dataclass(frozen=True, eq=False)
class Model:
    """The networks, the cohort statistics and the mixture bank of a source."""

    network: Segmenter
    """The primary network, which produces the segmentations."""
    cohort: CohortStatistics
    bank: MixtureBank
    auxiliary_networks: tuple[Segmenter, ...] = ()
    """Independently trained networks, each on its own grid. They teach the primary network and estimate its quality."""
    calibration: DiceCalibration | None = None

    @property
    def plan(self) -> Plan:
        """The plan from which the network was built."""
        return self.network.plan
