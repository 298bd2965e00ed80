"""Finds models in a folder, in the hub's cache, or on the hub."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import hf_hub_download, try_to_load_from_cache

RECOGNISER_FILES = (
    "onnx/encoder_model_quantized.onnx",
    "onnx/decoder_model_merged_quantized.onnx",
    "tokenizer.json",
)
CHAT_FILES = ("config.json", "model.safetensors", "tokenizer.json")
_VOICES = "rhasspy/piper-voices"

log = logging.getLogger(__name__)


class ModelError(ValueError):
    """A model is missing or unusable. The message is one line."""


@dataclass(frozen=True, slots=True)
class Models:
    """Each is a name on the Hugging Face hub or a folder; a voice is Piper's name, or its file."""

    recogniser: str = "onnx-community/moonshine-base-ONNX"
    chat: str = "HuggingFaceTB/SmolLM2-360M-Instruct"
    voice: str = "en_US-ljspeech-medium"

    def fetch(self, *, chat: bool = True) -> tuple[list[Path], list[Path], list[Path]]:
        """The files of the recogniser, the voice and the chat model.
        Only those that are not on this machine need the network."""
        return (
            _fetch(self.recogniser, RECOGNISER_FILES),
            _fetch_voice(self.voice),
            _fetch(self.chat, CHAT_FILES) if chat else [],
        )


def _fetch_voice(voice: str) -> list[Path]:
    if voice.endswith(".onnx"):
        path = Path(voice).expanduser().absolute()
        return _fetch(str(path.parent), [path.name, f"{path.name}.json"])
    if not (parts := re.fullmatch(r"(([a-z]+)_[A-Z]+)-(\w+)-(\w+)", voice)):
        raise ModelError(f"a voice is an .onnx file or a name like {Models().voice}, not {voice}")
    name = f"{parts[2]}/{parts[1]}/{parts[3]}/{parts[4]}/{voice}.onnx"
    return _fetch(_VOICES, [name, f"{name}.json"])


def _fetch(source: str, names: Sequence[str]) -> list[Path]:
    folder = Path(source).expanduser()
    if not folder.is_dir() and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source):
        return [_download(source, name) for name in names]
    for name in names:
        if not (folder / name).is_file():
            raise ModelError(f"a model is missing: there is no {folder / name}")
    return [folder / name for name in names]


def _download(repository: str, name: str) -> Path:
    try:
        if not isinstance(path := try_to_load_from_cache(repository, name), str):
            log.info("downloading %s of %s", name, repository)
            path = hf_hub_download(repository, name)
    except Exception as error:  # The hub's client passes on those of its HTTP library.
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        why = str(cause).strip().partition("\n")[0].partition(" for url")[0][:100]
        raise ModelError(f"cannot download {name} of the model {repository}: {why}") from None
    return Path(path)
