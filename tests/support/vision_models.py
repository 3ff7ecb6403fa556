"""Tiny random models of each kind that `mm prepare` runs, saved as transformers saves them."""

import json
import string

import torch
import transformers as hf

_SIZE = {"height": 56, "width": 56}
_VIT = {"hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2, "image_size": 56}


def _save(folder, model_class, config, processor=None, seed=0):
    torch.manual_seed(seed)
    model_class(config).save_pretrained(folder)
    if processor:
        (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder


def _dinov2():
    return hf.Dinov2Config(**_VIT, out_indices=[1, 2, 3, 4], reshape_hidden_states=False)


def depth(folder, seed=0, **more):
    config = hf.DepthAnythingConfig(
        backbone_config=_dinov2(),
        reassemble_hidden_size=16,
        neck_hidden_sizes=[8] * 4,
        fusion_hidden_size=8,
        head_hidden_size=8,
        initializer_range=0.2,
        **more,
    )
    processor = {"image_processor_type": "DPTImageProcessor", "size": _SIZE}
    return _save(folder, hf.DepthAnythingForDepthEstimation, config, processor, seed)


def dpt(folder, on_dinov2=False):
    backbone = {"backbone_config": _dinov2()} if on_dinov2 else _VIT | {"patch_size": 14}
    config = hf.DPTConfig(
        **backbone,
        backbone_out_indices=[0, 1, 2, 3],
        neck_hidden_sizes=[8] * 4,
        fusion_hidden_size=8,
        initializer_range=0.2,
    )
    processor = {"image_processor_type": "DPTImageProcessor", "size": _SIZE}
    return _save(folder, hf.DPTForDepthEstimation, config, processor)


def glpn(folder):
    config = hf.GLPNConfig(
        hidden_sizes=[8] * 4,
        depths=[1] * 4,
        num_attention_heads=[1] * 4,
        decoder_hidden_size=8,
        initializer_range=0.2,
    )
    processor = {"image_processor_type": "GLPNImageProcessor"}
    return _save(folder, hf.GLPNForDepthEstimation, config, processor)


def detector(folder):
    backbone = hf.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], out_indices=[1])
    config = hf.DetrConfig(
        backbone_config=backbone,
        id2label={0: "Person", 1: "traffic light"},
        **dict.fromkeys(("encoder_layers", "decoder_layers"), 1),
        **dict.fromkeys(("d_model", "encoder_ffn_dim", "decoder_ffn_dim"), 32),
        num_queries=3,
    )
    processor = {"image_processor_type": "DetrImageProcessor", "size": _SIZE}
    return _save(folder, hf.DetrForObjectDetection, config, processor)


def text_detector(folder):
    letters = [letter + end for end in ("", "</w>") for letter in string.ascii_lowercase]
    words = [*letters, "<|startoftext|>", "<|endoftext|>"]
    vocabulary = {word: number for number, word in enumerate(words)}
    hf.CLIPTokenizer(vocabulary, [], model_max_length=16).save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 16}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2}
    config = hf.OwlViTConfig(
        text_config=sizes | {"vocab_size": len(words)},
        vision_config=sizes | {"image_size": 56, "patch_size": 28},
        projection_dim=16,
    )
    processor = {"image_processor_type": "OwlViTImageProcessor", "size": _SIZE}
    return _save(folder, hf.OwlViTForObjectDetection, config, processor)


def segmenter(folder):
    widths = [8, 16, 32, 64]
    backbone = hf.Sam2HieraDetConfig(
        hidden_size=8,
        image_size=[128, 128],
        blocks_per_stage=[1] * 4,
        embed_dim_per_stage=widths,
        global_attention_blocks=[],
    )
    vision = hf.Sam2VisionConfig(
        backbone_config=backbone,
        backbone_channel_list=widths[::-1],
        backbone_feature_sizes=[[32, 32], [16, 16], [8, 8]],
        fpn_hidden_size=32,
    )
    config = hf.Sam2Config(
        vision_config=vision,
        prompt_encoder_config={"hidden_size": 32, "image_size": 128},
        mask_decoder_config={"hidden_size": 32, "mlp_dim": 32, "iou_head_hidden_dim": 32},
    )
    return _save(folder, hf.Sam2Model, config)
