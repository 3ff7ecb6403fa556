"""The image-to-video models of CogVideoX, HunyuanVideo and Wan."""

from functools import partial

import diffusers
import tokenizers
import transformers

from tests.support.models import Model
from tests.support.pipelines import (
    letter_tokenizer,
    randomise,
    text_encoder,
    wan_transformer,
    wan_vae,
)

_SMALL = {"intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
_VAE = {"block_out_channels": (4,) * 4, "latent_channels": 4, "layers_per_block": 1}


def _cogvideox(folder, learned=False):
    own = {"patch_size_t": 2, "patch_bias": False, "ofs_embed_dim": 8}
    transformer = diffusers.CogVideoXTransformer3DModel(
        num_layers=2,
        num_attention_heads=2,
        attention_head_dim=16,
        in_channels=8,
        out_channels=4,
        time_embed_dim=8,
        text_embed_dim=16,
        sample_frames=9,
        sample_height=4,
        sample_width=6,
        use_rotary_positional_embeddings=True,
        **({"use_learned_positional_embeddings": True} if learned else own),
    )
    if learned:  # it starts as the table that serves other lengths
        transformer.patch_embed.pos_embedding.normal_(0, 0.3)
    vae = diffusers.AutoencoderKLCogVideoX(
        **_VAE, norm_num_groups=2, scaling_factor=0.7, invert_scale_latents=not learned
    )
    scheduler = diffusers.CogVideoXDPMScheduler if learned else diffusers.CogVideoXDDIMScheduler
    diffusers.CogVideoXImageToVideoPipeline(
        letter_tokenizer(),
        text_encoder("t5"),
        vae.eval(),
        randomise(transformer, 0),
        scheduler(
            prediction_type="v_prediction",
            rescale_betas_zero_snr=True,
            clip_sample=False,
            timestep_spacing="trailing",
        ),
    ).save_pretrained(folder)


def _llava_tokenizer():
    """As with Llama's, the picture is the instruction's token 5, and the caption starts at 103."""
    from diffusers.pipelines.hunyuan_video import pipeline_hunyuan_video_image2video as module

    marks = ["<image>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "\n\n"]
    words = "<pad> <s> <unk> a cat dog runs far blur clip drifts still 0 1 2 3 4 the of video"
    vocabulary = {word: index for index, word in enumerate([*words.split(), *marks])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    backend.add_special_tokens(marks)
    backend.add_tokens(["atmo", "tempo"])  # two words in two pieces each make up the count
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 1)]
    )
    template = module.DEFAULT_PROMPT_TEMPLATE
    ids = backend.encode(template["template"].partition("{}")[0]).ids
    assert (ids.index(vocabulary["<image>"]), len(ids)) == (5, template["crop_start"])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>")


def _hunyuan(folder, kind="token_replace"):
    from tests.support.families import clip_text_encoder, word_tokenizer

    transformer = diffusers.HunyuanVideoTransformer3DModel(
        num_layers=1,
        num_single_layers=1,
        num_refiner_layers=1,
        num_attention_heads=2,
        attention_head_dim=12,
        rope_axes_dim=(2, 4, 6),
        in_channels=4 if kind == "token_replace" else 9,
        out_channels=4,
        text_embed_dim=16,
        pooled_projection_dim=8,
        guidance_embeds=kind == "token_replace",
        image_condition_type=kind,
    )
    tokenizer = _llava_tokenizer()
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(
            **_SMALL, hidden_size=8, image_size=48, patch_size=2
        ),
        text_config=transformers.LlamaConfig(
            **_SMALL | {"num_hidden_layers": 3}, hidden_size=16, vocab_size=32
        ),
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=0,
    )
    diffusers.HunyuanVideoImageToVideoPipeline(
        text_encoder=randomise(transformers.LlavaForConditionalGeneration(config), 0),
        tokenizer=tokenizer,
        text_encoder_2=clip_text_encoder(),
        tokenizer_2=word_tokenizer(),
        transformer=randomise(transformer, 0),
        vae=diffusers.AutoencoderKLHunyuanVideo(**_VAE, norm_num_groups=2).eval(),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=7.0),
        image_processor=transformers.CLIPImageProcessorPil(size=48, crop_size=48),
    ).save_pretrained(folder)


def _wan(folder, flf2v=False):
    settings, parts = {"num_layers": 2, "in_channels": 12}, {}
    if flf2v:
        settings |= {"image_dim": 8, "added_kv_proj_dim": 48, "pos_embed_seq_len": 10}
        config = transformers.CLIPVisionConfig(**_SMALL, hidden_size=8, image_size=16, patch_size=8)
        parts["image_encoder"] = transformers.CLIPVisionModelWithProjection(config).eval()
        parts["image_processor"] = transformers.CLIPImageProcessorPil(size=16, crop_size=16)
    randomise((vae := wan_vae()).encoder, 0, 0.1)  # a fresh one hardly sees the last frame
    diffusers.WanImageToVideoPipeline(
        tokenizer=letter_tokenizer(),
        text_encoder=text_encoder(),
        vae=vae,
        scheduler=diffusers.UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
        ),
        transformer=wan_transformer(**settings),
        **parts,
    ).save_pretrained(folder)


_native = partial(Model, flags=("--image",), over_diffusers=False)
_BOTH = ("--image", "--last-image")
MODELS = {
    "cogvideox-1.5-i2v": _native(_cogvideox, {}),
    "hunyuan-i2v": _native(_hunyuan, {}, more=("data.caption_dropout=0.3",)),
    "wan-last-frame": _native(
        _wan,
        {"first_and_last": 0.5},
        flags=_BOTH,
        more=("train.micro_batch_size=2", "train.global_batch_size=4"),
    ),
}
# These differ from those only inside the predictor, and are spared the runs on every layout.
VARIANTS = {
    "cogvideox-5b-i2v": _native(partial(_cogvideox, learned=True), {}),
    "hunyuan-33ch": _native(partial(_hunyuan, kind="latent_concat"), {}),
    "wan-flf2v": _native(partial(_wan, flf2v=True), {}, flags=_BOTH),
}
