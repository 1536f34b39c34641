"""Selection and ordering of a case's image channels."""

from collections.abc import Sequence

from shared.datasets.case import Case
from shared.datasets.naming import VolumeEntry
from shared.errors import InputError


def assemble_case(
    name: str,
    entries: Sequence[VolumeEntry],
    *,
    selected_channels: Sequence[str],
    declared_channels: Sequence[str],
    model_channels: Sequence[str],
) -> Case:
    """Combine the image files of one case.

    Args:
        name: The case name.
        entries: The case's image files.
        selected_channels: The channels that the user selected, by name or index. Empty selects all.
        declared_channels: The channel names in dataset.json.
        model_channels: The model's channel names, whose order applies if the files have the same names.
    """
    volumes_by_channel = {entry.channel: entry.volume for entry in entries}
    has_mixed_naming = len({type(channel) for channel in volumes_by_channel}) > 1
    if len(volumes_by_channel) < len(entries) or has_mixed_naming:
        titles = " and ".join(entry.volume.display_name for entry in entries[:3])
        raise InputError(f"{titles} name the same case. Remove or rename one.")

    if available_names := sorted(channel for channel in volumes_by_channel if isinstance(channel, str)):
        default_names = model_channels if sorted(model_channels) == available_names else available_names
        channel_names = tuple(selected_channels or default_names)
        if unknown_names := [channel for channel in channel_names if channel not in available_names]:
            raise InputError(f"it has no channel {unknown_names[0]!r}. It has: {', '.join(available_names)}.")
        return Case(name, tuple(volumes_by_channel[channel] for channel in channel_names), channel_names=channel_names)

    indices = tuple(_parse_channel_index(channel, declared_channels) for channel in selected_channels)
    selected_names = tuple(
        declared_channels[index] if index < len(declared_channels) else f"channel_{index}" for index in indices
    )
    channel_names = selected_names or tuple(declared_channels)
    if None in volumes_by_channel or list(volumes_by_channel) == [0]:  # One file, which may be 4D.
        return Case(name, (entries[0].volume,), channel_indices=indices or None, channel_names=channel_names)
    indices = indices or tuple(range(len(volumes_by_channel)))
    if missing_indices := [index for index in indices if index not in volumes_by_channel]:
        raise InputError(f"channel {missing_indices[0]:04d} is missing. Add it, or rename the files.")
    return Case(name, tuple(volumes_by_channel[index] for index in indices), channel_names=channel_names)


def _parse_channel_index(channel: str, declared_channels: Sequence[str]) -> int:
    if channel in declared_channels:
        return declared_channels.index(channel)
    if not channel.isdecimal():
        alternatives = f", or one of: {', '.join(declared_channels)}" if declared_channels else ""
        raise InputError(f"it has no channel {channel!r}. Give --channel an index from 0{alternatives}.")
    return int(channel)
