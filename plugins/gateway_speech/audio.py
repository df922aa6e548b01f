"""Reads a recording in any of the usual formats, a little at a time, with FFmpeg through PyAV."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from typing import Any, BinaryIO, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gateway import RequestError, Speech

Samples: TypeAlias = NDArray[np.float32]

# Other formats include playlists, which name further files and URLs.
FORMATS = "aac,aiff,amr,asf,avi,caf,flac,matroska,mov,mp3,mpeg,mpegts,ogg,w64,wav"
OPTIONS = {"format_whitelist": FORMATS, "protocol_whitelist": "none"}
MISSING_SECONDS = 1.0  # Encoders pad, and headers round.
MOST_BAD_PACKETS = 8  # Many files have one at their start or their end.
JUMP_SECONDS = 0.1  # In the timestamps. The resampler evens out a smaller one.
LONGEST_OGG_PAGE = 65_307


def measure(file: BinaryIO, max_seconds: float) -> float:
    """Its length in seconds, from a quick pass that decodes nothing. It refuses a broken file."""
    size = file.seek(0, os.SEEK_END)
    if not size:
        raise _refusal("it is empty")
    _require_whole(file, size)
    with _audio_of(file) as (container, stream):
        seconds, expected = 0.0, (container.start_time or 0) / 1e6
        for packet in container.demux(stream):
            length = float((packet.duration or 0) * stream.time_base)
            time = expected if packet.pts is None else float(packet.pts * stream.time_base)
            jump, expected = time - expected, time + length
            seconds += length + (jump if jump > -JUMP_SECONDS else 0)
            if seconds > max_seconds:
                raise _too_long(max_seconds)
        declared = _declared_seconds(container, stream)
    if seconds < declared - MISSING_SECONDS:
        raise _refusal(f"it is cut short: it has {seconds:.1f} of its {declared:.1f} seconds")
    return seconds


def decode(file: BinaryIO, max_seconds: float) -> Iterator[Samples]:
    """About a second at a time, in one channel. Gaps become silence, so times do not drift."""
    count = 0
    with _audio_of(file) as (container, stream):
        for samples in _resampled(_frames(container, stream), (container.start_time or 0) / 1e6):
            count += len(samples)
            if count > (max_seconds + MISSING_SECONDS) * Speech.RATE:
                raise _too_long(max_seconds)
            yield samples
    if not count:
        raise _refusal("it has no sound in it")


@contextmanager
def _audio_of(file: BinaryIO) -> Iterator[tuple[Any, Any]]:
    if not find_spec("av"):
        raise RequestError(
            "This server reads no audio. Its operator can `pip install av`.", status=501
        )
    import av

    file.seek(0)
    try:
        container = av.open(file, "r", options=OPTIONS, metadata_errors="ignore")
    except (av.FFmpegError, OSError):
        formats = "flac, mp3, mp4, mpeg, m4a, ogg, wav or webm"
        raise _refusal(f"it is not audio or video, or it is cut short. Send {formats}") from None
    with container:
        stream: Any = container.streams.best("audio")
        if not stream or not stream.codec_context:
            raise _refusal("it has no sound track that can be read")
        try:
            yield container, stream
        except (av.FFmpegError, OSError):
            raise _refusal("it is damaged, or cut short") from None


def _frames(container: Any, stream: Any) -> Iterator[Any]:
    import av

    bad_packets = 0
    for packet in container.demux(stream):
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            bad_packets += 1
            if bad_packets > MOST_BAD_PACKETS:
                raise


def _resampled(frames: Iterator[Any], expected: float) -> Iterator[Samples]:
    """Files that were joined may change their rate or their channels, or start their times again.

    `expected` is the time at which the file begins, which may be before its sound does.
    """
    graph, last_kind = None, None
    for frame in frames:
        kind = frame.sample_rate, frame.layout.name, frame.format.name
        time = expected if frame.time is None else frame.time
        jump, expected = time - expected, time + frame.samples / frame.sample_rate
        if not graph or kind != last_kind or abs(jump) > JUMP_SECONDS:
            yield from _filtered(graph, None) if graph else ()
            gap = round(jump * Speech.RATE) if jump > JUMP_SECONDS else 0
            for left in range(gap, 0, -Speech.RATE):
                yield np.zeros(min(left, Speech.RATE), np.float32)
            graph, last_kind = _graph_for(frame), kind
        yield from _filtered(graph, frame)
    yield from _filtered(graph, None) if graph else ()


def _graph_for(frame: Any) -> Any:
    import av

    graph = av.filter.Graph()
    source = graph.add_abuffer(
        sample_rate=frame.sample_rate,
        format=frame.format,
        layout=frame.layout,
        time_base=frame.time_base,
    )
    graph.link_nodes(
        source,
        graph.add("aresample", f"{Speech.RATE}:async=1"),
        graph.add("aformat", "sample_fmts=flt:channel_layouts=mono"),
        graph.add("asetnsamples", f"n={Speech.RATE}:p=0"),
        graph.add("abuffersink"),
    ).configure()
    return graph


def _filtered(graph: Any, frame: Any) -> Iterator[Samples]:
    """None is the end."""
    graph.push(frame)
    with suppress(BlockingIOError, EOFError):
        while True:
            yield np.nan_to_num(graph.pull().to_ndarray()[0], posinf=0, neginf=0).clip(-8, 8)


def _declared_seconds(container: Any, stream: Any) -> float:
    """What a header promises. Other formats' lengths are FFmpeg's guesses."""
    name = container.format.name.partition(",")[0]
    has_count = name == "mp3" and "encoder" in stream.metadata  # It comes with the count of frames.
    if stream.duration and (name in ("flac", "mov") or has_count):
        return float(stream.duration * stream.time_base)
    if name == "matroska" and len(container.streams) == 1:
        return float(container.duration or 0) / 1e6
    return 0


def _require_whole(file: BinaryIO, size: int) -> None:
    """FFmpeg takes what there is of these two, and says nothing."""
    file.seek(0)
    head = file.read(8)
    if head.startswith(b"RIFF"):
        declared = int.from_bytes(head[4:], "little")
        is_known = declared < 0x7FFF_0000  # A recorder that cannot seek writes a huge number.
        if is_known and size < declared - 64:
            raise _refusal(f"it is cut short: it has {size} of its {declared + 8} bytes")
    elif head.startswith(b"OggS"):
        file.seek(max(size - LONGEST_OGG_PAGE, 0))
        page = file.read().rpartition(b"OggS\0")[2]
        count = page[21] if len(page) > 21 else 255
        if len(page) < 22 + count + sum(page[22 : 22 + count]):
            raise _refusal("it is cut short, within its last page")


def _too_long(max_seconds: float) -> RequestError:
    return _refusal(
        f"it is longer than this server's limit of {max_seconds:g} seconds", "limit_exceeded"
    )


def _refusal(problem: str, code: str = "invalid_audio") -> RequestError:
    return RequestError(f"file: {problem}.", param="file", code=code)
