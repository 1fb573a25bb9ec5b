"""Encodes pictures with a transformers model's own processor and vision tower."""

import copy
import inspect
import sys
import threading
from collections.abc import Mapping
from importlib import import_module
from itertools import groupby
from typing import Any

import numpy as np
import torch
import transformers
from transformers import MODEL_MAPPING, AutoTokenizer
from transformers.models.auto.image_processing_auto import AutoImageProcessor
from transformers.utils import is_torchvision_available

from loadstone.engine.pictures import Embeds, Grid, Layout, Tile
from loadstone.errors import BadFileError, LoadError
from loadstone.formats.text_part import is_picture_encoder
from loadstone.formats.vision import PROCESSORS
from loadstone.message import Image
from loadstone.pictures import as_rgb
from loadstone.runtimes.configs import TorchConfig
from loadstone.runtimes.torch.loading import Builder
from loadstone.runtimes.torch.model_classes import choose_class
from loadstone.runtimes.torch.picture_inputs import is_bidirectional
from loadstone.units import format_names


class TorchEncoder:
    def __init__(self, config: TorchConfig, loaded: Any, device: torch.device, dtype: torch.dtype) -> None:
        """`loaded` is the model that writes the text. It has the tower too, if it could not be built without."""
        vision = config.vision
        assert vision
        self._processor, self._processing = _load_processor(config), threading.Lock()
        if vision.place == "cpu" and device.type != "cpu":
            device, dtype = torch.device("cpu"), torch.float32
        if vision.is_in_model:
            self._tower = loaded.base_model
        else:
            self._tower = _load_tower(config, device, dtype)
        self._device, self._dtype = device, dtype
        self._stand_in = self._tower.config.image_token_id
        self._bidirectional = is_bidirectional(self._tower.config.get_text_config())
        self._is_mrope = hasattr(self._tower, "get_rope_index")
        if self._is_mrope:
            images = self._processor.image_processor
            pixels = vision.most_tokens * (images.patch_size * images.merge_size) ** 2
            images.size.longest_edge, images.size.shortest_edge = pixels, min(pixels, images.size.shortest_edge)

    def layout(self, image: Image, mark: str) -> Layout:
        inputs, parts = self._process(image, mark), list[str | Tile]()
        for is_tile, tokens in self._runs(inputs):
            if is_tile:
                index = sum(isinstance(part, Tile) for part in parts)
                parts.append(Tile(index, len(tokens), self._bidirectional, self._grid(inputs, len(tokens))))
            else:
                with self._processing:
                    parts.append(self._processor.tokenizer.decode(tokens, clean_up_tokenization_spaces=False))
        return tuple(parts)

    @torch.inference_mode()
    def encode(self, image: Image, index: int) -> Mapping[int, Embeds]:
        inputs = self._process(image, "")
        wanted = inspect.signature(self._tower.get_image_features).parameters
        given = {name: value for name, value in inputs.to(self._device, self._dtype).items() if name in wanted}
        output = self._tower.get_image_features(**given, return_dict=True)
        # Qwen3-VL adds more features in its first layers. They ride along at the end of each row, as in llama.cpp.
        levels = [output.pooler_output, *(output.get("deepstack_features") or ())]
        embeds = torch.cat([torch.cat([part.flatten(0, -2) for part in level]) for level in levels], dim=1)
        lengths = [len(tokens) for is_tile, tokens in self._runs(inputs) if is_tile]
        return {at: part.float().cpu().numpy() for at, part in enumerate(embeds.split(lengths))}

    def _process(self, image: Image, mark: str) -> Any:
        processor, picture = self._processor, as_rgb(image)
        if processor.image_token not in mark:
            ends = [getattr(processor, f"vision_{end}_token", "") for end in ("start", "end")]
            mark = processor.image_token.join(ends)
        try:
            with self._processing:  # a tokenizer's settings are changed for each call
                return processor(images=[picture], text=[mark], add_special_tokens=False, return_tensors="pt")
        except ValueError as error:
            size = f"{picture.width} by {picture.height} pixels"
            raise BadFileError(f"This model cannot take a picture of {size} ({error}). Crop or resize it.") from None

    def _runs(self, inputs: Any) -> list[tuple[bool, list[int]]]:
        return [(is_tile, [*run]) for is_tile, run in groupby(inputs["input_ids"][0].tolist(), self._stand_in.__eq__)]

    def _grid(self, inputs: Any, length: int) -> Grid | None:
        if not self._is_mrope:
            return None
        ones = torch.ones(1, length, dtype=torch.long)
        found = self._tower.get_rope_index(ones * self._stand_in, ones, image_grid_thw=inputs["image_grid_thw"])[0]
        at_zero, moves = np.zeros((2, 4, length), np.int32)
        at_zero[:3], moves[:3] = found[:, 0].numpy(), 1
        return Grid(at_zero, moves, int(at_zero.max()) + 1)


def processor_class(name: str) -> Any:
    if name != "PixtralProcessor" or is_torchvision_available():
        return getattr(transformers, name)
    # It needs torchvision only to import one function, which the Pillow version of its image processor has too.
    package = "transformers.models.pixtral"
    sys.modules[f"{package}.image_processing_pixtral"] = import_module(f"{package}.image_processing_pil_pixtral")
    return import_module(f"{package}.processing_pixtral").PixtralProcessor


def _load_processor(config: TorchConfig) -> Any:
    """Without its parts for video and sound, which need torchvision and more."""
    kind = processor_class(PROCESSORS[config.checkpoint.config["model_type"]])

    class ForPictures(kind):  # type: ignore[valid-type, misc]
        def check_argument_for_proper_class(self, *_: object) -> None:
            pass

    folder = config.folder
    if not (config.tokenizer.folder / "tokenizer_config.json").is_file():
        raise LoadError("It has no tokenizer_config.json, which names the tokens around a picture.")
    parts = dict.fromkeys(kind.get_attributes()) | {
        "image_processor": AutoImageProcessor.from_pretrained(folder, backend="pil", trust_remote_code=False),
        "tokenizer": AutoTokenizer.from_pretrained(config.tokenizer.folder, trust_remote_code=False),
    }
    settings, accepted = kind.get_processor_dict(folder)[0], inspect.signature(kind.__init__).parameters
    return ForPictures(**{name: value for name, value in settings.items() if name in accepted} | parts)


def _load_tower(config: TorchConfig, device: torch.device, dtype: torch.dtype) -> Any:
    """The vision model, less its language model."""
    whole = copy.deepcopy(choose_class(config, whole=True).config)
    vars(whole).pop("quantization_config", None)
    if hasattr(whole, "audio_config"):
        whole.audio_config = None
    kind = MODEL_MAPPING[type(whole)]

    def without_text(self: Any, *arguments: object, **named: object) -> None:
        kind.__init__(self, *arguments, **named)
        decoder = self.get_decoder()
        setattr(self, next(name for name, module in self.named_children() if module is decoder), None)

    # transformers finds the renamings of an older checkpoint by a class's name and module.
    tower: Any = type(kind.__name__, (kind,), {"__init__": without_text, "__module__": kind.__module__})
    state = Builder(config, dtype, whole=True).state()
    model, outcome = tower.from_pretrained(
        None,
        config=whole,
        state_dict={name: tensor for name, tensor in state.items() if is_picture_encoder(name)},
        dtype=dtype,
        device_map={"": device},
        use_kernels=False,
        output_loading_info=True,
    )
    if missing := sorted(outcome["missing_keys"]):
        raise LoadError(f"Its picture encoder lacks these tensors as floats: {format_names(missing, 3)}.")
    return model.eval()
