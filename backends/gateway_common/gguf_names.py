"""What the names of GGUF files say: their parts, their quantisation and their companions."""

import re
from pathlib import Path

PART = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")
USUAL_TAG = "Q4_K_M"  # As for llama.cpp and Ollama.
MMPROJ = re.compile(r"mmproj.*\.gguf$", re.IGNORECASE)
PRECISION = r"(?:UD-)?[IT]?Q\d\w*|(?:BF|FP?)16|FP?32|MXFP4\w*"
NOT_IN_A_STEM = re.compile(
    rf"^mtp-|mmproj|[-_.](?:{PRECISION})\b|(-\d{{5}}-of-\d{{5}})?\.gguf$", re.IGNORECASE
)
TAG = re.compile(rf"(?<![^-_.])({PRECISION})(?=[-.])", re.IGNORECASE)
HEAD = re.compile(r"^mtp-.*\.gguf$", re.IGNORECASE)
ADAPTER = re.compile(r"lora|adapter", re.IGNORECASE)
COMPANIONS = re.compile(r"mmproj|imatrix|^mtp-", re.IGNORECASE)


def tag_of(name: str, names: list[str]) -> str:
    """Its quantisation, if that tells it from the other `names`. Otherwise the whole name."""
    tags = TAG.findall(Path(name).name)
    return tags[-1].upper() if tags and tagged(names, tags[-1]) == [name] else name


def stem_of(name: str) -> str:
    """What the files of one model have in common."""
    return re.sub(r"[\W_]|model", "", NOT_IN_A_STEM.sub("", Path(name).name)).lower()


def parts_of(name: str) -> list[str]:
    if not (split := PART.search(name)):
        return [name]
    stem, count = name[: split.start()], max(int(split[1]), 1)
    return [f"{stem}-{part:05}-of-{count:05}.gguf" for part in range(1, count + 1)]


def choose_companion(model: str, names: list[str], kind: re.Pattern[str] = MMPROJ) -> str | None:
    """One that has the model's name, or any part of it where the files are all of one model."""
    own = stem_of(model)
    is_alone = all(stem_of(it) == own or ADAPTER.search(it) for it in models_among(names))
    found = [
        name
        for name in names
        if kind.search(Path(name).name)
        and (stem_of(name) in own if is_alone else stem_of(name) == own)
    ]
    if exact := [it for it in found if it in (f"mmproj-{model}", f"mtp-{model}")]:
        return exact[0]
    return next(iter(tagged(found, "F16") or sorted(found)), None)


def models_among(names: list[str]) -> list[str]:
    ggufs = (name for name in names if name.lower().endswith(".gguf"))
    return sorted({parts_of(name)[0] for name in ggufs if not COMPANIONS.search(Path(name).name)})


def tagged(models: list[str], tag: str) -> list[str]:
    """The tag must be whole, so Q4_K is not Q4_K_M, and F16 is not BF16."""
    whole = re.compile(rf"(^|[-_./]){re.escape(tag)}[-./]", re.IGNORECASE)
    return list(filter(whole.search, models))
