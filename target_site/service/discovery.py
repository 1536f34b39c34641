"""Turn the files of an inbox group or a spooled series into scans, each with the key that identifies it."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from shared.datasets.case import Case
from shared.datasets.discovery import assemble_cases, find_images
from shared.datasets.naming import VolumeEntry
from shared.errors import InputError
from shared.io.dicom.grouping import group_files
from shared.io.dicom.series import is_dicom_file
from shared.io.file_names import escape_file_name
from shared.io.volume_file import VolumeFile
from shared.storage.digests import compute_cache_key
from target_site.jobs.inputs import JobInput, list_case_files, load_input
from target_site.jobs.instance_identity import InstanceIdentity, read_instance_identity
from target_site.jobs.spool import Spool
from target_site.jobs.store import JobStore
from target_site.service.inbox import InputFileGroup


@dataclass(frozen=True)
class DiscoveredScan:
    """A case that may need a job.

    Attributes:
        input_key: See `Job.input_key`.
        name: The preferred stem of its result. Empty if no file or directory name describes it.
        identity: That of its first DICOM file, or None.
    """

    job_input: JobInput
    input_key: str
    name: str
    identity: InstanceIdentity | None


@dataclass
class Discovery:
    """The scans among some files, and a message for each set of files that is unreadable or is not a scan."""

    scans: list[DiscoveredScan] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)


@dataclass
class ScanFinder:
    """Finds scans for a model with `model_channels`. `channels` is the user's selection."""

    store: JobStore
    spool: Spool
    channels: Sequence[str]
    model_channels: Sequence[str] = ()
    _digests_by_files_key: dict[str, str] = field(default_factory=dict)

    def find_spooled_scans(self, series_key: str) -> Discovery:
        """Return the volumes of one series that arrived over the network."""
        discovery = Discovery()
        self._add_series(discovery, series_key, {}, None, "")
        return discovery

    def find_group_scans(
        self, root: Path, group: InputFileGroup, identities: dict[Path, InstanceIdentity]
    ) -> Discovery:
        """Return the scans of an inbox group. Each patient's files are examined apart from all others."""
        discovery = Discovery(problems=list(group.errors))
        paths_by_patient = defaultdict(list)
        default_patient_key = next((identity.patient_key for identity in identities.values()), "")
        for path in map(Path, group.files):
            paths_by_patient[identities[path].patient_key if path in identities else default_patient_key].append(path)
        cases: list[Case] = []
        for paths in paths_by_patient.values():
            try:
                dataset = find_images(
                    root, file_paths=paths, channels=self.channels, model_channels=self.model_channels
                )
            except InputError as error:
                discovery.problems.append(str(error))
                continue
            cases += dataset.cases
            discovery.problems += dataset.problems
            discovery.skipped += dataset.skipped
        if unknown_paths := [path for path in map(Path, group.files) if path not in identities and _is_unknown(path)]:
            example_path = unknown_paths[0].relative_to(root)
            message = f"{len(unknown_paths)} file(s) such as {example_path}: not a scan format. Extract or convert them"
            (discovery.skipped if cases else discovery.problems).append(message)

        cases_by_series: dict[str, Case] = {}
        for case in cases:
            case_identities = [identities[path] for path in list_case_files(case) if path in identities]
            series_keys = {identity.series_key for identity in case_identities}
            if len(series_keys) == len(case.images) == len(case.dicom_series) == 1:
                cases_by_series.setdefault(series_keys.pop(), case)
            else:
                self._add_case(discovery, case, root, group, case_identities)
        for series_key, case in cases_by_series.items():
            series_files = {
                path: identity for path, identity in identities.items() if identity.series_key == series_key
            }
            self._add_series(discovery, series_key, series_files, case, escape_file_name(group.name))
        return discovery

    def _add_case(
        self, discovery: Discovery, case: Case, root: Path, group: InputFileGroup, identities: list[InstanceIdentity]
    ) -> None:
        """Add a scan that is not one DICOM series: volume files, or several series that are its channels or slices."""
        job_input = JobInput.from_case(case)
        if identities:
            input_key = compute_cache_key(min(identity.series_key for identity in identities), len(case.images))
        else:
            try:
                if job_input.files_key not in self._digests_by_files_key:
                    self._digests_by_files_key[job_input.files_key] = case.compute_digest()
            except InputError as error:
                discovery.problems.append(f"case {case.name}: {error}")
                return
            relative_paths = [str(path.relative_to(root)) for path in list_case_files(case)]
            input_key = compute_cache_key(relative_paths, self._digests_by_files_key[job_input.files_key])
        prefix = escape_file_name(group.name)
        is_named_after_group = case.name == prefix or case.name.startswith(f"{prefix}_")
        name = case.name if is_named_after_group else f"{prefix}_{case.name}"
        discovery.scans.append(DiscoveredScan(job_input, input_key, prefix and name, next(iter(identities), None)))

    def _add_series(
        self,
        discovery: Discovery,
        series_key: str,
        series_files: dict[Path, InstanceIdentity],
        series_case: Case | None,
        group_name: str,
    ) -> None:
        """Add the volumes of a series, from `series_files` and from the instances that arrived by any other route."""
        other_paths = self.spool.list_files(series_key)
        for job in self.store.list_jobs("series_key = ?", series_key):
            if job_input := load_input(self.store, job.id):
                other_paths += list_case_files(job_input.case)
        files_by_slice: dict[str, tuple[Path, InstanceIdentity]] = {}
        for path, identity in (*series_files.items(), *_read_identities(set(other_paths) - series_files.keys())):
            if identity.series_key == series_key:  # A directory may have been reused for another patient.
                files_by_slice.setdefault(identity.slice_key, (path, identity))
        if not files_by_slice:
            discovery.problems.append("its stored files cannot be read.")
            return
        first_path, first_identity = next(iter(files_by_slice.values()))
        grouped = group_files((path for path, _ in files_by_slice.values()), Path(first_path.anchor))
        if series_case is None:
            discovery.problems += grouped.problems
            discovery.skipped += [] if grouped.series else grouped.skipped or ["it is a segmentation, not a scan"]
        for series in grouped.series:
            # The suffix that `group_files` gives each echo or component depends on the headers only.
            variant = series.name.rpartition("_s")[2] if len(grouped.series) > 1 else ""
            name = group_name and series_case and (f"{group_name}_s{variant}" if variant else series_case.name)
            series = replace(series, name=name or "of this job")
            if series_case:
                cases = [replace(series_case, images=(series,))]
            else:
                cases, problems = assemble_cases([VolumeEntry("scan", series)], self.channels)
                discovery.problems += problems
            input_key = compute_cache_key(series_key, variant)
            discovery.scans += [
                DiscoveredScan(JobInput.from_case(case), input_key, name or "", first_identity) for case in cases
            ]


def _read_identities(paths: Iterable[Path]) -> list[tuple[Path, InstanceIdentity]]:
    return [(path, identity) for path in sorted(paths) if (identity := read_instance_identity(path))]


def _is_unknown(path: Path) -> bool:
    return not (VolumeFile.get_volume_name(path) or is_dicom_file(path))
