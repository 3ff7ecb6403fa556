"""The prompts of a verdict: some that ask for the subject, and as many that ask for others."""

from collections import Counter
from collections.abc import Sequence
from itertools import cycle, islice, takewhile
from typing import NamedTuple

from mm.common.triggers import filled_in, has_trigger_word, with_class_word
from mm.data.dataset import Dataset
from mm.data.order import shuffled
from mm.evaluation.clips import USUAL_PROMPTS, Prompt, as_prompts
from mm.evaluation.material import Material
from mm.evaluation.models import Model
from mm.sampling.files import read_prompts

_SCENES = (
    "on a beach at sunset, coming towards the camera",
    "in a busy street at night, turning around",
    "in a snowy forest, moving to the left",
    "in a bright kitchen, in close-up",
    "on a mountain path, as the camera circles",
    "in the rain, hurrying to the right",
    "in an old library, looking up",
    "on a boat at sea, swaying",
    "in a desert at noon, moving away",
    "on a stage under coloured lights, dancing",
    "in a garden in spring, looking around",
    "on a station platform, as a train passes",
)
_OTHER_SUBJECTS = (
    "a young woman walks through a park",
    "an old man reads a newspaper in a cafe",
    "a dog runs across a field",
    "a man in a suit talks to the camera",
    "a red car drives along a coast road",
    "a cat jumps onto a table",
    "a woman with grey hair waters her plants",
    "a horse trots through shallow water",
    "a cook stirs a pot in a restaurant",
    "a robot waves its arm in a factory",
    "a bird takes off from a branch",
    "a cyclist rides over a bridge",
)
_LOOSE_ENDS = {"a", "an", "the", "is", "are", "in", "on", "at", "of", "with", "and"}


class Prompts(NamedTuple):
    subject: list[Prompt]
    others: list[Prompt]  # as many, with one seed each; or none
    are_new: bool  # They are not the table's.


def prompts_of_trial(material: Material, tuned: Model) -> Prompts:
    options, held = material.options, material.held
    trigger = tuned.config.data.trigger
    clips = [prompt.clip for prompt in material.prompts]
    # A model that trained from scratch may draw noise for words that it has never read.
    are_new = not (material.has_held_out or options.prompts or material.training.began_from_scratch)
    listed = material.prompts
    if are_new:
        captions = [prompt.text for prompt in listed]
        listed = as_prompts(_new_prompts(captions, tuned), held, clips, options)
        listed = listed[: options.max_prompts]
    subject = [prompt for prompt in listed if names_subject(prompt.text, trigger)] or listed
    without_trigger = [prompt.text for prompt in listed if prompt not in subject]
    if options.all_checkpoints:  # A few prompts come round again, with new seeds.
        count = options.max_prompts or max(USUAL_PROMPTS, len(subject))
        repeated = list(islice(cycle(_distinct_first(subject)), count))
        seeded = as_prompts([prompt.text for prompt in repeated], held, clips, options)
        subject = [old._replace(seeds=new.seeds) for old, new in zip(repeated, seeded, strict=True)]
    if material.is_conditioned(tuned):  # A clip's first frame or control shows the subject.
        return Prompts(subject, [], are_new)
    texts = _other_texts(material, tuned, subject, without_trigger)
    others = as_prompts(list(islice(cycle(texts), len(subject))), held, clips, options)
    return Prompts(subject, [other._replace(seeds=other.seeds[:1]) for other in others], are_new)


def names_subject(text: str, trigger: str | None) -> bool:
    return bool(trigger and has_trigger_word(filled_in(text, trigger), trigger))


def _distinct_first(prompts: Sequence[Prompt]) -> list[Prompt]:
    """So that the first round sees as many different texts as it can."""
    seen = Counter[str]()

    def repeat(prompt: Prompt) -> int:
        seen[prompt.text] += 1
        return seen[prompt.text]

    return sorted(prompts, key=repeat)


def _new_prompts(captions: Sequence[str], tuned: Model) -> list[str]:
    """The run's preview prompts, and then new scenes."""
    previews = (tuned.trained_with.get("preview") or {}).get("prompts") or []
    scenes = in_new_scenes(captions, tuned.config.data.trigger)
    return [*(text for text in previews if text not in captions), *scenes]


def in_new_scenes(captions: Sequence[str], trigger: str | None) -> list[str]:
    """Each scene follows the words with which all captions begin, or else the trigger."""
    if not trigger:  # Any word of a caption may be the subject's name.
        pairs = zip(cycle(captions), _SCENES)
        return [f"{caption.rstrip(' ,.')}, {scene}" for caption, scene in pairs]
    captions = [caption for caption in captions if names_subject(caption, trigger)] or captions
    places = zip(*(caption.split() for caption in captions), strict=False)
    words = [place[0] for place in takewhile(lambda place: len(set(place)) == 1, places)]
    if len(set(captions)) == 1 and len(words) > 4:  # That is the whole of its scene.
        words = []
    while words and words[-1].lower() in _LOOSE_ENDS:
        words.pop()
    subject = with_class_word(" ".join(words).rstrip(",."), [trigger], "[trigger]") or "[trigger]"
    return [f"{subject} {scene}" for scene in _SCENES]


def _other_texts(
    material: Material,
    tuned: Model,
    subject: Sequence[Prompt],
    without_trigger: Sequence[str],
) -> Sequence[str]:
    """A LoRA without a trigger is meant to change every video, unless others are named."""
    options, trigger = material.options, tuned.config.data.trigger
    if options.other_prompts:
        return read_prompts(options.other_prompts, options.overrides)
    if without_trigger:
        return without_trigger
    asked = {prompt.text for prompt in subject}
    known = [
        text for data in material.training.before(tuned) for text in _captions(data, len(subject))
    ]
    known = [text for text in known if text not in asked and not names_subject(text, trigger)]
    if known:
        return known
    if not trigger:
        return []
    word = (tuned.trained_with.get("preserve") or {}).get("class_word") or ""
    texts = []
    for prompt, other in zip(subject, cycle(_OTHER_SUBJECTS)):
        texts += [other, with_class_word(filled_in(prompt.text, trigger), [trigger], word) or other]
    return texts


def _captions(dataset: Dataset, most: int) -> list[str]:
    return [dataset[clip].captions[0] for clip in shuffled(len(dataset), "fixed")[:most].tolist()]
