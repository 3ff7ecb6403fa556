import json
import shutil
from types import SimpleNamespace

import diffusers
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

from tests.support.models import Model
from tests.support.pipelines import randomise

SPECIAL = ("<|endoftext|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>")
TRANSFORMER = {
    **{"num_layers": 2, "num_refiner_layers": 1, "num_attention_heads": 2, "ffn_dim": 32},
    **{"attention_head_dim": 16, "hidden_size": 24, "rope_freq_dim": 2, "text_dim": 16},
    **{"in_channels": 4, "audio_in_channels": 8},
    **{"freq_dim": 8, "time_embed_hidden_dim": 24, "time_embed_dim": 16},
}


def _text_encoder():
    """It is read after its 50th layer."""
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    text = {"vocab_size": 264, "hidden_size": 16, "intermediate_size": 16, "head_dim": 8}
    text |= {"num_hidden_layers": 51, "num_attention_heads": 2, "num_key_value_heads": 1}
    vision = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    vision |= {"patch_size": 8, "out_hidden_size": 16, "num_position_embeddings": 16}
    names = ("vision_start", "vision_end", "image", "video")
    config = transformers.Qwen3VLConfig(
        text_config=text | {"rope_parameters": rope},
        vision_config=vision | {"deepstack_visual_indexes": [0]},
        **{f"{name}_token_id": index for index, name in enumerate(names, 1)},
    )
    model = randomise(transformers.Qwen3VLForConditionalGeneration(config), 1, 0.05)
    model.get_input_embeddings().weight.data.normal_()
    return model


def _vae():
    return diffusers.AutoencoderKLMiniMaxH3(
        latent_channels=4,
        block_out_channels=(4, 4, 4),
        layers_per_block=1,
        spatial_downsample_factors=(2, 2, 2),
        temporal_downsample_factors=(1, 2, 2),
        norm_num_groups=1,
        decoder_num_layers=1,
        decoder_num_attention_heads=2,
        decoder_attention_head_dim=8,
        latents_mean=(0.3, -0.2, 0.1, 0.5),
        latents_std=(1.5, 0.7, 2.0, 1.1),
    )


def _audio_vae():
    return diffusers.AutoencoderKLMiniMaxH3Audio(
        encoder_dim=4,
        encoder_rates=(8, 5, 5),
        latent_dim=16,
        latent_channels=8,
        num_attention_heads=2,
        decoder_dim=16,
        decoder_rates=(5, 5, 8),
        decoder_kernel_sizes=(9, 9, 16),
        resblock_kernel_sizes=(3,),
        resblock_dilation_sizes=((1,),),
        sampling_rate=8000,
        latents_mean=torch.linspace(-0.3, 0.4, 8).tolist(),
        latents_std=torch.linspace(0.6, 2.0, 8).tolist(),
    )


def _save(folder):
    torch.manual_seed(0)
    letters = [*SPECIAL, *sorted(ByteLevel.alphabet())]
    pipeline = diffusers.MiniMaxH3Blocks().init_pipeline()
    pipeline.update_components(
        tokenizer=transformers.Qwen2Tokenizer({c: i for i, c in enumerate(letters)}, []),
        text_encoder=_text_encoder(),
        vae=randomise(_vae(), 2, 0.05),
        audio_vae=randomise(_audio_vae(), 3, 0.05),
        transformer=randomise(diffusers.MiniMaxH3Transformer3DModel(**TRANSFORMER), 4, 0.2),
        transformer_ref=randomise(diffusers.MiniMaxH3Transformer3DModel(**TRANSFORMER), 5, 0.2),
        scheduler=diffusers.MiniMaxH3Scheduler(shift=8.0),
        audio_scheduler=diffusers.MiniMaxH3Scheduler(shift=2.0),
        reference_image_short_edge=32,
    )
    pipeline.save_pretrained(str(folder))
    # The whole processor cannot be built without torchvision.
    transformers.Qwen2VLImageProcessorPil(
        patch_size=8, size={"shortest_edge": 2048, "longest_edge": 65536}, image_std=[0.5] * 3
    ).save_pretrained(folder / "processor")
    index = json.loads((path := folder / "modular_model_index.json").read_text())
    index["processor"][:2] = "transformers", "Qwen3VLProcessor"
    path.write_text(json.dumps(index))


def with_wide_adaln(folder, copy):
    """The pipeline with a time embedding so wide that frozen AdaLN layers are projected."""
    shutil.copytree(folder, copy)
    torch.manual_seed(0)
    wide = {"freq_dim": 32, "time_embed_hidden_dim": 96, "time_embed_dim": 160}
    transformer = diffusers.MiniMaxH3Transformer3DModel(**TRANSFORMER | wide)
    randomise(transformer, 4, 0.1).save_pretrained(copy / "transformer")
    return copy


class _VideoProcessor:
    """For frames that need no scaling, from the patches that the image processor cuts."""

    temporal_patch_size = 2

    def __init__(self, image_processor):
        self.image_processor = image_processor

    def __call__(self, videos, **_):
        patches, grids = [], []
        for video in videos:
            frames = [*video, *video[-1:]][: len(video) + len(video) % 2]
            cut = self.image_processor(images=frames, do_resize=False, return_tensors="pt")
            # It gives each picture twice in time, and a video has two frames there.
            twice = cut["pixel_values"].view(len(frames), -1, 3, 2, 64)
            pairs = torch.stack([twice[::2, :, :, 0], twice[1::2, :, :, 0]], dim=3)
            patches.append(pairs.flatten(0, 1).flatten(1))
            grids.append([len(pairs), *cut["image_grid_thw"][0, 1:].tolist()])
        return {"pixel_values_videos": torch.cat(patches), "video_grid_thw": torch.tensor(grids)}


def their_pipeline(folder):
    pipeline = diffusers.ModularPipeline.from_pretrained(str(folder))
    pipeline.load_components([n for n in pipeline.pretrained_component_names if n != "processor"])
    images = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder / "processor")
    kinds = {SPECIAL.index("<|image_pad|>"): 1, SPECIAL.index("<|video_pad|>"): 2}
    pipeline.processor = SimpleNamespace(
        image_processor=images,
        video_processor=_VideoProcessor(images),
        create_mm_token_type_ids=lambda rows: [[kinds.get(i, 0) for i in ids] for ids in rows],
    )
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


MODELS = {
    "minimax_h3": Model(
        _save,
        {"first_frame": 0.25, "first_and_last": 0.5},
        shape=(22, 32, 48),
        fps=24,
        flags=("--image", "--last-image"),
        sound=True,
    )
}
