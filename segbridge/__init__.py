"""Source-free domain adaptation of medical image segmentation models between hospitals.

Research software, not a medical device.
"""

from protocol.site.creation import HospitalCertificates
from segbridge.api.federation import Coordinator, Member
from segbridge.api.source import Source
from segbridge.api.target import Target
from segbridge.api.tools import check, compare, doctor, evaluate, inspect, phantoms
from shared.errors import (
    BundleError,
    DeviceWarning,
    InputError,
    PolicyError,
    SegbridgeError,
    SiteError,
    TrainingError,
    TransportError,
)
from shared.runtime.progress import Progress
from shared.runtime.threads import limit_thread_pools

__version__ = "0.1.0"

__all__ = [
    "BundleError",
    "Coordinator",
    "DeviceWarning",
    "HospitalCertificates",
    "InputError",
    "Member",
    "PolicyError",
    "Progress",
    "SegbridgeError",
    "SiteError",
    "Source",
    "Target",
    "TrainingError",
    "TransportError",
    "check",
    "compare",
    "doctor",
    "evaluate",
    "inspect",
    "phantoms",
]

limit_thread_pools()
