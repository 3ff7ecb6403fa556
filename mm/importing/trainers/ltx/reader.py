"""A config as a whole, with its optimizer, its noise levels and its validation videos."""

from mm.importing.trainers import training
from mm.importing.trainers.ltx.data import read_data, read_older_conditions, read_strategy
from mm.importing.trainers.ltx.model import read_adapter, read_ltx2, read_ltx_video
from mm.importing.trainers.table import Table
from mm.importing.trainers.translation import Translation

_GUIDANCE = {
    "audio_cfg_scale": "diffusion.audio_guidance",
    "stg_scale": "diffusion.stg_scale",
    "video_stg_scale": "diffusion.stg_scale",
    "audio_stg_scale": "diffusion.audio_stg_scale",
    "video_modality_guidance_scale": "diffusion.modality_scale",
    "audio_modality_guidance_scale": "diffusion.audio_modality_scale",
    "guidance_rescale": "diffusion.guidance_rescale",
}


def read(translation: Translation, config: Table) -> None:
    model = config.table("model")
    is_older = "model_source" in model or "conditioning" in config
    is_ours = read_ltx_video(translation, model) if is_older else read_ltx2(translation, model)
    read_adapter(translation, model, config.table("lora"))
    read_data(translation, config.table("data"))
    translation.set("data.caption_dropout", 0)
    if is_older:
        read_older_conditions(translation, config.table("conditioning"))
    else:
        read_strategy(translation, config.table("training_strategy"))
    training.set_run_name(translation, None, config.get("output_dir", str))
    translation.set("train.seed", config.get("seed", int, 42))
    _read_optimization(translation, config.table("optimization"))
    _read_acceleration(translation, config.table("acceleration"))
    if is_ours:
        _read_noise(translation, config.table("flow_matching"), is_older)
    _read_validation(translation, config.table("validation"), is_older)

    checkpoints = config.table("checkpoints")
    checkpoints.ignore("precision", "no_resume", "save_training_state")
    translation.set("checkpoint.every", checkpoints.get("interval", int, 0))
    translation.set("checkpoint.keep", max(0, checkpoints.get("keep_last_n", int, 1)))
    config.table("hub").ignore("hub_model_id")
    wandb = config.table("wandb")
    wandb.ignore("project", "log_validation_videos")
    if wandb.get("enabled", bool):
        translation.set("logging.wandb_project", wandb.get("project", str, "ltxv-trainer"))
    else:
        wandb.ignore_all()


def _read_optimization(translation: Translation, section: Table) -> None:
    section.ignore("enable_gradient_checkpointing")
    training.set_length(translation, section.get("steps", int, 3000))
    accumulation = section.get("gradient_accumulation_steps", int, 1)
    training.set_batch(translation, section.get("batch_size", int, 2), accumulation)
    translation.set("train.max_grad_norm", section.get("max_grad_norm", float))
    lr = section.get("learning_rate", float, 5e-4)
    training.set_optimizer(translation, section.get("optimizer_type", str), lr)
    schedule = section.get("scheduler_type", str, "linear")
    shape = section.table("scheduler_params")
    training.set_torch_schedule(translation, schedule, shape, factors=(1.0, 0.1))


def _read_acceleration(translation: Translation, section: Table) -> None:
    section.ignore("offload_optimizer_during_validation", "compile_with_inductor")
    section.ignore("compilation_mode")
    training.set_precision(translation, section.get("mixed_precision_mode", str))
    if (name := section.get("quantization", str, "no_change")) != "no_change":
        training.set_quantization(translation, "predictor", name)
    if section.get("load_text_encoder_in_8bit", bool):
        translation.set("text_encoder.quantize", "int8")


def _read_noise(translation: Translation, section: Table, is_older: bool) -> None:
    options = section.table("timestep_sampling_params")
    mode = section.get("timestep_sampling_mode", str, "shifted_logit_normal")
    if mode == "uniform":
        training.set_noise(translation, "uniform", 1.0)
        levels = options.get("min_value", float, 0.0), options.get("max_value", float, 1.0)
        training.set_noise_range(translation, levels)
    elif mode == "shifted_logit_normal":  # which is the presets' own
        translation.set("diffusion.logit_std", options.get("std", float))
        if not is_older:
            translation.set("diffusion.uniform_share", options.get("uniform_prob", float))
    else:
        raise section.error("timestep_sampling_mode", "should be uniform or shifted_logit_normal")


def _read_validation(translation: Translation, section: Table, is_older: bool) -> None:
    usual = (704, 480, 161) if is_older else (960, 544, 89)
    width, height, frames = section.get("video_dims", tuple[int, int, int], usual)
    if not translation.has_dataset_file:
        translation.set("data.frames", frames)
        translation.set("data.height", height)
        translation.set("data.width", width)
        translation.set("data.fps", section.get("frame_rate", float))
        translation.set("data.buckets", "auto")
        translation.leave_out(
            "The resolution buckets, which were given to the preprocessing script. The validation "
            f"videos' size, {width}x{height} with {frames} frames, bounds the sizes that train, "
            "and previews have the commonest of those. To set others, use data.buckets."
        )
    samples = section.tables("samples")
    prompts = [sample.get("prompt", str, "") for sample in samples]
    prompts = prompts or section.get("prompts", list[str], [])
    conditions = [condition for sample in samples for condition in sample.tables("conditions")]
    _read_reference_size(translation, section, conditions)
    # An interval that is null turns validation off, and one that is left out is 100.
    every = section.get("interval", int, 0 if "interval" in section.values else 100)
    if not (prompts and every):
        for table in (section, *samples):
            table.ignore_all()
        return
    if conditions or "images" in section or "reference_videos" in section:
        translation.leave_out(
            "The validation samples' own pictures, videos and sounds. A preview takes its "
            "conditions from a training clip."
        )
    section.ignore("prompts", "images", "reference_videos", "include_reference_in_output")
    section.ignore("skip_initial_validation", "generate_audio", "generate_video", "frame_rate")
    section.ignore_default("videos_per_prompt", 1)
    training.set_prompts(translation, prompts)
    translation.set("preview.every", every)
    translation.set("preview.seed", section.get("seed", int, 42))
    translation.set("preview.steps", section.get("inference_steps", int, 50 if is_older else 30))
    translation.set("preview.negative_prompt", section.get("negative_prompt", str))
    guidance = section.get("guidance_scale", float)
    usual_guidance = 3.5 if is_older else 3.0
    translation.set(
        "preview.guidance", section.get("video_cfg_scale", float, guidance or usual_guidance)
    )
    if is_older:
        return
    translation.set("diffusion.audio_guidance", guidance)
    for theirs, ours in _GUIDANCE.items():
        translation.set(ours, section.get(theirs, float))
    translation.set("diffusion.stg_blocks", section.get("stg_blocks", list[int]))
    if section.get("stg_mode", str) == "stg_v":
        translation.set("diffusion.audio_stg_scale", 0)


def _read_reference_size(translation: Translation, section: Table, conditions: list[Table]) -> None:
    """Validation must state the scale at which the references were preprocessed."""
    factors = [section.get("reference_downscale_factor", int, 1)]
    for condition in conditions:
        condition.ignore_all()
        factors.append(condition.get("downscale_factor", int, 1))
        if condition.get("temporal_scale_factor", int, 1) != 1:
            translation.leave_out("temporal_scale_factor: a reference has the clip's frame rate.")
    if max(factors) > 1 and translation.imported.settings.get("conditions.reference"):
        translation.set("predictor.reference_downscale", max(factors))
