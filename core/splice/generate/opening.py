"""Open a decoder's session, and choose the cache that suits the model and the devices that read it."""

from __future__ import annotations

import copy
from collections.abc import Sequence

import splice
from splice.contract import HOST
from splice.generate import fixed_present, last_position, trials
from splice.generate.caches import Cache, GrowingCache, SharedCache
from splice.generate.decoder import Decoder
from splice.generate.device_caches import GrowingDeviceCache, Homes, LeftPaddedCache, SharedDeviceCache
from splice.generate.folder import Folder
from splice.generate.ports import MASK, Ports, State, read_ports
from splice.ort.terms.assignment import input_devices


def open_decoder(folder: Folder, options: splice.SessionOptions | None) -> tuple[splice.InferenceSession, Decoder]:
    """The model is loaded a second time only if `fixed_present` has rewritten it, and that proves of no use."""
    may_rewrite = not (folder.shares_buffer or folder.attends_in_chunks)
    opened = _opened(folder, options, [last_position, fixed_present] if may_rewrite else [last_position])
    opened = opened or _opened(folder, options, [last_position])
    assert opened
    return opened


def _opened(
    folder: Folder, options: splice.SessionOptions | None, rewriters: Sequence[object]
) -> tuple[splice.InferenceSession, Decoder] | None:
    options = splice.SessionOptions() if options is None else copy.copy(options)
    if isinstance(getattr(options, "rewriters", None), list | tuple):  # The session refuses anything else.
        options.rewriters = [*options.rewriters, *rewriters]
    session = splice.InferenceSession(folder.model, options)
    try:
        ports = read_ports(session, folder)
        if cache := _cache(session, ports, folder):
            return session, Decoder(ports, cache, folder)
    except BaseException:
        session.close()
        raise
    session.close()
    return None


def _cache(session: splice.InferenceSession, ports: Ports, folder: Folder) -> Cache | None:
    """None if no cache suits the model as it was rewritten."""
    states, homes = ports.states, _homes(session, ports.states)
    on_device = any(device != HOST for device in homes.values())
    if fixed_present.is_applied(session):
        may_pad = on_device and trials.may_pad_left(session, ports, folder)
        return LeftPaddedCache(session, states, homes, folder) if may_pad else None
    if not (folder.shares_buffer and MASK in ports.types):
        return GrowingDeviceCache(session, states, homes) if on_device else GrowingCache(session, states)
    if on_device:
        return SharedDeviceCache(session, states, homes, folder, trials.may_pad_right(session, ports, folder))
    return SharedCache(session, states, folder.context_length)


def _homes(session: splice.InferenceSession, states: Sequence[State]) -> Homes:
    devices = {member.device.name: member.device for member in session._open().lineup.members}
    readers = input_devices(session._plan())
    return {state.past: devices.get(readers.get(state.past, HOST.name), HOST) for state in states}
