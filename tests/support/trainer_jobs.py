"""Configs of ai-toolkit and the LTX trainer, written from their schemas, and their import."""

import json

import yaml

import mm
from mm.config.sources import merge
from mm.importing.run import import_files


def toolkit_job(**changes):
    """A job with the keys that the web UI fills in. `changes` merge into its process."""
    process = {
        "type": "diffusion_trainer",
        "training_folder": "output",
        "sqlite_db_path": "./jobs.db",
        "device": "cuda",
        "trigger_word": None,
        "performance_log_every": 10,
        "network": {
            "type": "lora",
            "linear": 8,
            "linear_alpha": 8,
            "conv": 16,
            "conv_alpha": 16,
            "lokr_full_rank": True,
            "lokr_factor": -1,
            "network_kwargs": {"ignore_if_contains": []},
        },
        "save": {"dtype": "bf16", "save_every": 200, "max_step_saves_to_keep": 3},
        "datasets": [toolkit_dataset("stills")],
        "train": {
            "batch_size": 2,
            "gradient_accumulation": 3,
            "steps": 1200,
            "bypass_guidance_embedding": False,
            "train_unet": True,
            "train_text_encoder": False,
            "gradient_checkpointing": True,
            "noise_scheduler": "flowmatch",
            "optimizer": "adamw8bit",
            "optimizer_params": {"weight_decay": 0.0001},
            "lr": 0.0002,
            "timestep_type": "sigmoid",
            "content_or_style": "balanced",
            "ema_config": {"use_ema": False, "ema_decay": 0.99},
            "disable_sampling": False,
            "dtype": "bf16",
            "diff_output_preservation": False,
            "diff_output_preservation_multiplier": 1,
            "diff_output_preservation_class": "person",
            "switch_boundary_every": 1,
            "loss_type": "mse",
        },
        "logging": {"log_every": 1, "use_ui_logger": True},
        "model": {
            "name_or_path": "Wan-AI/Wan2.1-T2V-1.3B-Diffusers",
            "arch": "wan21:1b",
            "quantize": False,
            "qtype": "qfloat8",
            "quantize_te": False,
            "qtype_te": "qfloat8",
            "low_vram": True,
            "model_kwargs": {},
        },
        "sample": {
            "sampler": "flowmatch",
            "sample_every": 300,
            "width": 640,
            "height": 384,
            "samples": [{"prompt": "a heron in the reeds"}, {"prompt": "a heron flies"}],
            "neg": "",
            "seed": 7,
            "walk_seed": True,
            "guidance_scale": 4,
            "sample_steps": 25,
            "num_frames": 41,
            "fps": 16,
        },
    }
    config = {"name": "heron", "process": [merge(process, changes)]}
    return {"job": "extension", "config": config, "meta": {"name": "[name]", "version": "1.0"}}


def toolkit_dataset(folder, **changes):
    return {
        "folder_path": str(folder),
        "mask_path": None,
        "mask_min_value": 0.1,
        "default_caption": "",
        "caption_ext": "txt",
        "caption_dropout_rate": 0.05,
        "cache_latents_to_disk": True,
        "is_reg": False,
        "network_weight": 1,
        "resolution": [512],
        "controls": [],
        "shrink_video_to_frames": True,
        "num_frames": 1,
        "flip_x": False,
        "num_repeats": 1,
    } | changes


def ltx_config(**changes):
    config = {
        "model": {
            "model_path": "models/ltx-2.3-22b-dev.safetensors",
            "text_encoder_path": "models/gemma",
            "training_mode": "lora",
            "load_checkpoint": None,
        },
        "lora": {"rank": 8, "alpha": 4, "dropout": 0.0},
        "training_strategy": {
            "name": "flexible",
            "video": {"is_generated": True, "latents_dir": "latents"},
            "audio": {"is_generated": True, "latents_dir": "audio_latents"},
        },
        "optimization": {"learning_rate": 3e-4, "steps": 40, "batch_size": 1},
        "data": {"preprocessed_data_root": "set/.precomputed", "num_dataloader_workers": 2},
        "validation": {"samples": [{"prompt": "a heron calls"}], "video_dims": [640, 384, 49]},
        "checkpoints": {"interval": 20, "keep_last_n": -1},
        "wandb": {"enabled": False, "project": "herons", "tags": ["birds"]},
        "seed": 5,
        "output_dir": "outputs/heron",
    }
    return merge(config, changes)


def import_tree(tree, folder, name="job.yaml"):
    """The import of a tree, or of a file's bytes, and the path of the config that it wrote."""
    if not isinstance(tree, bytes):
        tree = (json.dumps(tree) if name.endswith(".json") else yaml.dump(tree)).encode()
    (folder / name).write_bytes(tree)
    output = folder / "imported.yaml"
    return import_files([folder / name], output), output


def load_tree(tree, folder, name="job.yaml"):
    """The loaded config, and what was not carried over as one text."""
    imported, output = import_tree(tree, folder, name)
    assert imported.problem is None
    return mm.load_config(output), "\n".join(imported.left_out)
