"""A student's config: its teacher's model, set up to sample in a few Euler steps."""

from mm.common.errors import UserError
from mm.common.runs import split_ema
from mm.config.recipes import DistillConfig
from mm.config.schema import Config
from mm.config.sources import Tree, merge
from mm.families.spec import NO_TEACHER, ModelSpec
from mm.loading import parent
from mm.objectives.flow import FlowMatching
from mm.parts.location import PIPELINE_INDEX, Location

_INHERITED = ("task", "ae", "text_encoder", "image_encoder", "predictor", "diffusion", "data")


def inherit(tree: Tree) -> Tree:
    """Put a teacher run's model and data beneath the user's own keys."""
    section = tree.get("distill")
    if (
        tree.get("recipe") != "distill"
        or not isinstance(section, dict)
        or not section.get("teacher")
    ):
        return tree
    folder, ema = split_ema(section["teacher"])
    if not (found := parent.find(tree, folder, "distill.teacher", "distill.teacher")):
        location = Location.parse(section["teacher"], "distill.teacher")
        if location.is_local and not location.file(PIPELINE_INDEX):
            raise UserError(f"distill.teacher: {location} holds no trained diffusion model.")
        return tree | {"from_pretrained": location.root, "distill": section | {"teacher": None}}
    saved, section = found.manifest.config, section | ({"teacher_ema": True} if ema else {})
    if (own := saved.get("distill") or {}).get("teacher") == found.name:
        # The student's own checkpoint stands in, and it samples in another way than its teacher.
        section = {key: own[key] for key in ("teacher_steps", "guidance")} | section
    base: Tree = {key: saved.get(key) for key in _INHERITED}
    base["predictor"] |= {"from_pretrained": None}
    base["data"] |= {"caption_dropout": 0}  # the student never runs without its prompt
    base["data"].pop("on_change", None)  # consent to that is for one run
    if isinstance(data := tree.get("data"), dict) and {"frames", "height", "width"} & set(data):
        base["data"]["buckets"] = None
    return merge(base, tree | {"distill": section | {"teacher": found.name}})


def complete(config: Config, spec: ModelSpec) -> None:
    config.distill = distill = config.distill or DistillConfig()
    diffusion = spec.diffusion
    if not distill.teacher and not spec.predictor.from_pretrained:
        raise UserError(NO_TEACHER)
    if not isinstance(diffusion, FlowMatching) or len(spec.predictor.experts()) > 1:
        raise UserError("recipe=distill needs a flow-matching model with a single expert.")
    steps, guidance = spec.sampling_defaults()
    assert not isinstance(guidance, tuple), "there is one expert"
    distill.teacher_steps = distill.teacher_steps or steps
    distill.guidance = guidance if distill.guidance is None else distill.guidance
    diffusion.sampler, diffusion.sample_steps, diffusion.sample_guidance = "euler", distill.steps, 1
    # The recipe picks each sample's noise level itself.
    diffusion.timesteps, diffusion.weighting, diffusion.noise_range = "uniform", "none", (0.0, 1.0)
