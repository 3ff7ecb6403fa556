"""The keys for a workflow's files: the model's parts, its LoRAs and its upscaler."""

import re
from dataclasses import dataclass
from pathlib import Path

from mm.importing.comfyui.families import NAMED_EXPERT, Family
from mm.importing.comfyui.folders import ModelFile, ModelsFolder
from mm.importing.comfyui.graph import Link, Node, upstream
from mm.importing.comfyui.passes import Passes
from mm.importing.comfyui.stages import Stage
from mm.importing.comfyui.tracing import Tracer
from mm.importing.presets import closest_preset, has_section


def text_encoder_files(tracer: Tracer, stage: Stage) -> list[ModelFile]:
    link = next(filter(None, (node.source("clip") for node in stage.positive)), None)
    return tracer.files(link, "the text encoder", "clip")


@dataclass
class PartReader:
    tracer: Tracer
    family: Family
    passes: Passes
    folder: ModelsFolder

    def read(self, after: list[Node]) -> None:
        """`after` are the nodes that the finished latents go through."""
        imported = self.tracer.imported
        stage = self.passes.first[0]
        self._predictor()
        self._text_encoders(text_encoder_files(self.tracer, stage))
        before = upstream(stage.node)
        decoders = [node for node in after if node.source("samples")]
        sound = [node for node in decoders if "audio" in node.kind.lower()]
        pictures = [node for node in (*decoders, *before) if node not in sound]
        self._loaded("ae", _first_link(pictures, "vae"))
        if has_section(imported.preset, "audio_ae"):
            link = _first_link(sound, "vae", "audio_vae") or _first_link(before, "audio_vae")
            self._loaded("audio_ae", link)
        if has_section(imported.preset, "image_encoder"):
            self._loaded("image_encoder", _first_link(before, "clip_vision"))
        elif _first_link(before, "clip_vision"):
            imported.leave_out(f"Its CLIP vision model: {imported.preset} takes none.")
        self._adapters()

    def _path(self, file: ModelFile) -> Path:
        """Where it is, or else where ComfyUI would have it."""
        if found := self.folder.find(file):
            return found
        path = self.folder.expected(file)
        if path not in (missing := self.tracer.imported.missing):
            missing.append(path)
        return path

    def _set(self, key: str, file: ModelFile) -> None:
        imported = self.tracer.imported
        path = self._path(file)
        holder = imported.awaited if path in imported.missing else imported.settings
        holder[key] = path.as_posix()

    def _loaded(self, section: str, link: Link | None) -> None:
        if files := self.tracer.files(link, f"the part {section}", "vae"):
            self._set(f"{section}.from_pretrained", files[0])
        else:
            self._published(section)

    def _published(self, section: str) -> None:
        self.tracer.imported.leave_out(
            f"No file is known for {section}, so the preset's is downloaded. To use one of yours, "
            f"set {section}.from_pretrained."
        )

    def _predictor(self) -> None:
        imported = self.tracer.imported
        model = self.passes.first[0].model
        path = self.folder.find(model.file) if model.file else None
        imported.preset, differences = closest_preset(self.family.presets, path)
        if not model.file:
            self._published("predictor")
            return
        self._set("predictor.from_pretrained", model.file)
        imported.settings |= differences
        low = self.passes.low_noise if self.family.has_experts else []
        if low and low[0].model.file:
            self._set("predictor.low_noise_from_pretrained", low[0].model.file)
        elif self.family.has_experts and not low and NAMED_EXPERT.search(model.file.name):
            imported.settings["predictor.boundary_ratio"] = None  # One expert does all steps.
        if self.family.is_ltx2 and "distilled" in model.file.parts[-1].lower():
            imported.advice.append(
                f"{model.file.parts[-1]} is distilled for few steps, which training would undo. To "
                "train, put the dev model in predictor.from_pretrained, and its distilled LoRA in "
                "sampling.loras."
            )
        dtype = model.loader.given("weight_dtype")
        if isinstance(dtype, str) and dtype.startswith("fp8") and "fp8" not in model.file.name:
            imported.leave_out(
                f"{model.loader} rounds the weights to fp8. For that, set predictor.quantize=fp8."
            )

    def _text_encoders(self, files: list[ModelFile]) -> None:
        if not files:
            self._published("text_encoder")
        elif pattern := self.family.second_encoder:
            ordered = sorted(
                files, key=lambda file: bool(re.search(pattern, file.parts[-1].lower()))
            )
            for index, file in enumerate(ordered):
                self._set(f"text_encoder.{index}.from_pretrained", file)
        else:
            encoder, *others = sorted(files, key=lambda file: "gemma" not in file.parts[-1].lower())
            self._set("text_encoder.from_pretrained", encoder)
            # Those in the predictor's own file are found without being named.
            if self.family.is_ltx2 and others and others[0] != self.passes.first[0].model.file:
                self._set("text_encoder.connectors", others[0])

    def _adapters(self) -> None:
        """Every LoRA is on while sampling, as in the workflow, and none while training."""
        passes = self.passes
        settings = self.tracer.imported.settings
        if self.family.has_experts and passes.low_noise:
            loras = self._loras(passes.high_noise, "@high") + self._loras(passes.low_noise, "@low")
        else:
            loras = self._loras(passes.first)
        if loras:
            settings["sampling.loras"] = loras
        if passes.upscaler:
            settings["sampling.upscaler"] = self._path(passes.upscaler).as_posix()
            if (refining := self._loras(passes.second)) != loras:
                settings["sampling.refine_loras"] = refining

    def _loras(self, stages: list[Stage], expert: str = "") -> list[str]:
        loras = stages[-1].model.loras
        for stage in stages:
            if stage.model.loras != loras:
                self.tracer.imported.leave_out(
                    f"{stage.node} has other LoRAs than {stages[-1].node}, whose LoRAs mm uses "
                    "for the steps of both."
                )
        return [f"{self._path(lora.file)}:{lora.strength:g}{expert}" for lora in loras]


def _first_link(nodes: list[Node], *names: str) -> Link | None:
    return next(filter(None, (node.source(*names) for node in nodes)), None)
