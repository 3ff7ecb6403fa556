"""Adapter files as other trainers write them, and the same updates merged into diffusers by hand.

The outside names are those of the authors' and ComfyUI's model code. diffusers' own checkpoint
converters say which of its tensors each one is.
"""

import torch
from diffusers.loaders import single_file_utils as converters
from safetensors.torch import save_file

WIDTH, FFN = 48, 64  # of the tiny Wan


def _wan_shapes(channels, image):
    square, shapes = (WIDTH, WIDTH), {}
    block = {f"{a}_attn.{n}": square for a in ("self", "cross") for n in "qkvo"}
    block |= {f"{a}_attn.norm_{n}": (WIDTH,) for a in ("self", "cross") for n in "qk"}
    block |= {"ffn.0": (FFN, WIDTH), "ffn.2": (WIDTH, FFN), "norm3": (WIDTH,)}
    if image:
        block |= {"cross_attn.k_img": square, "cross_attn.v_img": square}
        block |= {"cross_attn.norm_k_img": (WIDTH,)}
        shapes |= {"img_emb.proj.0": (8,), "img_emb.proj.1": (8, 8)}
        shapes |= {"img_emb.proj.3": (WIDTH, 8), "img_emb.proj.4": (WIDTH,)}
    shapes |= {f"blocks.{i}.{name}": shape for i in range(2) for name, shape in block.items()}
    shapes |= {"text_embedding.0": (WIDTH, 16), "text_embedding.2": square}
    shapes |= {"time_embedding.0": (WIDTH, 32), "time_embedding.2": square}
    shapes |= {"time_projection.1": (6 * WIDTH, WIDTH), "head.head": (16, WIDTH)}
    return shapes | {"patch_embedding": (WIDTH, channels, 1, 2, 2)}


def _hunyuan_shapes(d=24):
    square, mlp = (d, d), {"mlp.fc1": (4 * d, d), "mlp.fc2": (d, 4 * d)}
    stream = {"attn_qkv": (3 * d, d), "attn_proj": square, "mod.linear": (6 * d, d), **mlp}
    stream |= {"attn_q_norm": (12,), "attn_k_norm": (12,)}
    refiner = {"self_attn_qkv": (3 * d, d), "self_attn_proj": square, "norm1": (d,), **mlp}
    refiner |= {"adaLN_modulation.1": (2 * d, d)}
    shapes = {f"double_blocks.0.{s}_{n}": v for s in ("img", "txt") for n, v in stream.items()}
    shapes |= {f"txt_in.individual_token_refiner.blocks.0.{n}": v for n, v in refiner.items()}
    for name in ("time_in", "guidance_in", "txt_in.t_embedder"):
        shapes |= {f"{name}.mlp.0": (d, 256), f"{name}.mlp.2": square}
    return shapes | {
        **{"txt_in.c_embedder.linear_1": (d, 16), "txt_in.c_embedder.linear_2": square},
        **{"vector_in.in_layer": (d, 8), "vector_in.out_layer": square},
        **{"txt_in.input_embedder": (d, 16), "img_in.proj": (d, 4, 1, 2, 2)},
        **{"final_layer.linear": (16, d), "final_layer.adaLN_modulation.1": (2 * d, d)},
        "single_blocks.0.linear1": (7 * d, d),
        "single_blocks.0.linear2": (d, 5 * d),
        "single_blocks.0.modulation.linear": (3 * d, d),
        "single_blocks.0.q_norm": (12,),
    }


def _ltx_shapes(d=32):
    block = {f"attn{i}.{n}": (d, d) for i in (1, 2) for n in ("to_q", "to_k", "to_v", "to_out.0")}
    block |= {"attn1.q_norm": (d,), "ff.net.0.proj": (4 * d, d), "ff.net.2": (d, 4 * d)}
    shapes = {f"transformer_blocks.1.{name}": shape for name, shape in block.items()}
    shapes |= {"patchify_proj": (d, 4), "proj_out": (4, d), "adaln_single.linear": (6 * d, d)}
    return shapes | {"adaln_single.emb.timestep_embedder.linear_1": (d, 256)}


SHAPES = {
    "wan": _wan_shapes(4, image=False),
    "wan-i2v": _wan_shapes(12, image=True),
    "hunyuan": _hunyuan_shapes(),
    "ltx": _ltx_shapes(),
}


def in_diffusers(model, changes):
    changes = dict(changes)
    if model != "hunyuan":
        name = "convert_wan_transformer_to_diffusers"
        name = "convert_ltx_transformer_checkpoint_to_diffusers" if model == "ltx" else name
        return getattr(converters, name)(changes)
    single = {}  # that converter assumes the real width when it splits linear1
    for kind in ("weight", "bias"):
        if (fused := changes.pop(f"single_blocks.0.linear1.{kind}", None)) is not None:
            names = ("attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp")
            for name, part in zip(names, fused.split([24, 24, 24, 96]), strict=True):
                single[f"single_transformer_blocks.0.{name}.{kind}"] = part
    return converters.convert_hunyuan_video_transformer_to_diffusers(changes) | single


def random_adapter(shapes, seed=0, differences=False):
    """The file's tensors by layer and ending, and what they add to each weight and bias.

    With `differences` it is like lightx2v's: whole changes for norms, biases and convolutions.
    """
    generator, tensors, changes = torch.Generator().manual_seed(seed), {}, {}

    def draw(*shape):
        return 0.1 * torch.randn(shape, generator=generator)

    for layer, shape in shapes.items():
        if len(shape) == 2:
            down, up = draw(2, shape[1]), draw(shape[0], 2)
            own = {"lora_down.weight": down, "lora_up.weight": up, "alpha": torch.tensor(3.0)}
            tensors |= {(layer, ending): tensor for ending, tensor in own.items()}
            changes[f"{layer}.weight"] = 1.5 * up @ down
        elif differences:
            tensors[layer, "diff"] = changes[f"{layer}.weight"] = draw(*shape)
        if differences and (len(shape) > 1 or layer.endswith(("norm1", "norm3", ".0", ".4"))):
            tensors[layer, "diff_b"] = changes[f"{layer}.bias"] = draw(shape[0])
    return tensors, changes


def save(path, tensors, spell=lambda layer: f"diffusion_model.{layer}", metadata=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    named = {f"{spell(layer)}.{ending}": tensor for (layer, ending), tensor in tensors.items()}
    save_file(named, path, metadata)
    return path


@torch.no_grad()
def add(model, changes, strength=1.0):
    for name, change in changes.items():
        model.get_parameter(name).add_(strength * change)
