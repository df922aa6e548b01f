"""`gateway transcribe FILE...`"""

import argparse
import json
import logging
import sys
from collections import Counter
from pathlib import Path
from typing import Any

from tqdm import tqdm

from gateway import GatewayError, Pipeline, StartupError

SUFFIXES = {"srt": ".srt", "vtt": ".vtt", "text": ".txt", "json": ".json", "verbose_json": ".json"}


def main(arguments: list[str]) -> int:
    flags = _parser().parse_args(arguments)
    targets = _targets(flags)
    logging.getLogger("gateway").setLevel(logging.WARNING)
    fields: dict[str, Any] = {"response_format": flags.format, "translate": flags.translate}
    fields |= {name: getattr(flags, name) for name in ("language", "prompt")}
    for name, value in flags.field:
        if name.endswith("[]"):
            fields.setdefault(name[:-2], []).append(value)
        else:
            fields[name] = value
    failures = 0
    with Pipeline(flags.model) as pipeline:
        for file, target in targets:
            try:
                reply = _transcribe(pipeline, file, fields)
                text = reply if isinstance(reply, str) else json.dumps(reply, ensure_ascii=False)
                if target:
                    target.write_text(text, encoding="utf-8")
                print(target or text)
            except (GatewayError, OSError) as error:
                print(f"gateway: {file}: {str(error).removeprefix('file: ')}", file=sys.stderr)
                failures += 1
    return 1 if failures else 0


def _parser() -> argparse.ArgumentParser:
    about = "Writes subtitles beside each recording. It needs no server."
    parser = argparse.ArgumentParser("gateway transcribe", description=about)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE", help="audio or video")
    parser.add_argument("--model", default="openai/whisper-small", help="default: %(default)s")
    parser.add_argument("--format", choices=SUFFIXES, default="srt", help="default: %(default)s")
    parser.add_argument("--output", metavar="FOLDER", help="where to write, or - to print")
    parser.add_argument("--force", action="store_true", help="replace files that exist")
    parser.add_argument("--language", help="such as en. By default it is detected")
    parser.add_argument("--prompt", help="text whose style and spellings to follow")
    parser.add_argument("--translate", action="store_true", help="into English")
    parser.add_argument(
        "--field",
        action="append",
        default=[],
        type=_field,
        metavar="NAME=VALUE",
        help="any field of the form, such as use_beam_search=true or 'keywords[]=Siobhan'",
    )
    return parser


def _field(given: str) -> tuple[str, str]:
    name, equals, value = given.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError("should be NAME=VALUE")
    return name, value


def _targets(flags: argparse.Namespace) -> list[tuple[Path, Path | None]]:
    """Checked first, since the model takes long to load."""
    for file in flags.files:
        if not file.is_file():
            raise StartupError(f"there is no file {file}.")
    if flags.output == "-":
        return [(file, None) for file in flags.files]
    if flags.output and not Path(flags.output).is_dir():
        raise StartupError(f"there is no folder {flags.output}.")
    suffix = SUFFIXES[flags.format]
    targets = [Path(flags.output or it.parent, it.stem + suffix) for it in flags.files]
    for target, count in Counter(targets).items():
        if count > 1 or target in flags.files:
            raise StartupError(
                f"two files would be called {target}. Transcribe them one at a time."
            )
        if target.exists() and not flags.force:
            raise StartupError(f"{target} exists. To replace it, add --force.")
    return list(zip(flags.files, targets, strict=True))


def _transcribe(pipeline: Pipeline, file: Path, fields: dict[str, Any]) -> Any:
    layout = "{desc} {bar} {percentage:3.0f}% {elapsed}<{remaining}"
    with tqdm(desc=file.name, total=1, bar_format=layout, disable=None, leave=False) as bar:
        return pipeline.transcribe(
            file,
            on_progress=lambda done, total: bar.update(done / max(total, 1e-3) - bar.n),
            **fields,
        )
