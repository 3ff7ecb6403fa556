"""`mm encode`: fill the feature store with whatever it lacks."""

import logging
from collections.abc import Callable, Mapping
from contextlib import closing
from functools import cache, partial
from pathlib import Path

from torch import Tensor

from mm import device
from mm.checkpoint.settings import load_job
from mm.common.errors import UserError
from mm.common.files import GIB
from mm.common.progress import Progress, silent
from mm.common.runs import INDEX
from mm.conditioning.given import PICTURES
from mm.config.conditions import Kinds
from mm.config.sources import ConfigSource
from mm.data.loader import prefetch, read_sample
from mm.data.splits import Clips
from mm.data.store import Store, is_done, read_index, stored_parts, with_ae_dtype, write_entry
from mm.device.memory import USABLE
from mm.distributed.world import World, connect
from mm.encoders.frozen import Encoders
from mm.loading.conditions import with_named_files
from mm.loading.config import Config
from mm.loading.recipe import recipe_of
from mm.loading.resolve import load_config
from mm.media.base import ClipError, Framing
from mm.nn.features import Tensors
from mm.planning.encoders import EncoderMemory
from mm.sampling.triggers import with_trigger
from mm.weights.checkpoint import latest_readable

log = logging.getLogger(__name__)


def encode(*sources: ConfigSource, progress: Progress = silent) -> None:
    """Encodes the kinds that the config loads, or both if it loads neither."""
    config = load_config(*sources)
    # The store of a run that is under way must hold what that run reads.
    found = latest_readable(Path(config.train.output_dir))
    store = config.data.cache_dir
    if found and store and store == found[1].config["data"]["cache_dir"]:
        config = load_job(*sources)
    config.require_files()
    if not config.is_diffusion:
        raise UserError(f"recipe={config.recipe} has no frozen encoders, so nothing to store.")
    if not config.data.cache_dir:
        raise UserError("data.cache_dir is missing. Set it to a folder for the features.")
    if not (config.load_video_features or config.load_text_features):
        config = load_config(config, "load_video_features=true", "load_text_features=true")
    config.spec.check_libraries()
    parts = stored_parts(config)
    here = device.select(config.train.device)
    config = config.with_values({"train.cuda_graph": False}).for_device(here)
    config = with_ae_dtype(config, type(here))
    with connect(here, config.parallel.timeout_seconds) as world:
        budget_gb = here.budget_gb(config.train)
        if config.load_text_features and config.stream_text_encoders is None and budget_gb:
            memory = EncoderMemory(config.spec, config.dtype, on_host=not here.accelerator)
            streams = memory.must_stream_text(USABLE * budget_gb * GIB)
            config = config.with_values({"stream_text_encoders": streams})
        progress = progress if world.is_main else silent
        world.on_main(lambda: read_index(config))
        # The store also serves runs that validate on other clips, and so train on these.
        every = config.with_values({"data.on_overlap": "keep"})
        data = Clips(every, world, progress, Path(config.data.cache_dir or "", INDEX))
        config = with_named_files(config, data.train.condition_counts())
        digests = world.on_main(lambda: {key: part.weights_digest() for key, part in parts.items()})
        fill_store(config, data, digests, world, progress)


def fill_store(
    config: Config,
    data: Clips,
    digests: Mapping[str, str],
    world: World,
    progress: Progress,
    *,
    resuming: bool = False,
) -> None:
    """Collective: encode what the store lacks, and free the encoders afterwards."""
    datasets = [*data.datasets, *data.by_stage[:-1]]
    stores = [Store(config, dataset, digests) for dataset in datasets]
    world.on_main(stores[0].create)
    for store in stores:
        store.identify_clips(world, progress)
        if resuming:
            store.trust_last_check(world)

    def build(video: bool) -> Encoders:
        return config.spec.build_encoders(config.dtype, video=video, text=not video)

    # One encoder at a time, and none if there is nothing for it to do.
    def captions() -> int:
        return sum(world.everywhere(lambda: _encode_captions(stores, world, build, progress)))

    after_clips = bool(config.spec.conditioning.shown)  # they are read with the clips' pictures
    texts = 0 if after_clips else captions()
    latents = 0
    failed = set[str]()
    build_once = cache(build)  # for the clips of all stores
    for store in stores:
        device.free_unused()
        shares = world.everywhere(partial(_encode_clips, store, world, build_once, progress))
        failures = [error for _, errors in shares for error in errors]
        for error in failures:
            if error.name not in failed:  # Each stage's size fails again.
                log.warning("Skipping %s", error)
        failed |= {error.name for error in failures}
        store.dataset.require_usable({error.name: error.reason for error in failures})
        latents += sum(count for count, _ in shares)
    build_once.cache_clear()
    device.free_unused()
    if after_clips:
        texts = captions()
        device.free_unused()
    skipped = len(failed) + sum(len(dataset.skipped) for dataset in data.datasets)
    log.info(
        "Encoded %d latent(s) and %d text(s) into %s; %d clip(s) skipped.",
        *(latents, texts, stores[0].root, skipped),
    )


def _encode_captions(
    stores: list[Store], world: World, build: Callable[[bool], Encoders], progress: Progress
) -> int:
    config = stores[0].config
    preview = config.preview
    negative = config.spec.negative_prompt
    prompts = []
    if preview:
        prompts = [with_trigger(prompt, config.data) for prompt in preview.prompts]
        prompts.append(negative(preview.negative_prompt))
    if recipe_of(config).needs_negative_prompt:
        prompts.append(negative())
    mine = {
        path: (store, caption)
        for store in stores
        for caption, path in store.my_captions(world, prompts)
    }
    todo = [(path, *entry) for path, entry in mine.items() if not is_done(path)]
    if todo:
        encoders = build(False)
        for done, (path, store, (text, clip, kinds)) in enumerate(todo, 1):
            try:
                pictures = None if clip is None else store.read_video(clip, kinds)[PICTURES]
            except ClipError as error:
                write_entry(path, {}, error.reason)
                continue
            states = encoders.encode_caption(text, pictures)
            if not all(tensor.isfinite().all() for tensor in states):
                raise UserError(f"The states of {text[:60]!r} are not finite. Use bf16 or fp32.")
            write_entry(path, {str(index): tensor for index, tensor in enumerate(states)})
            progress("texts", done, len(todo))
    return len(todo)


def _encode_clips(
    store: Store, world: World, build: Callable[[bool], Encoders], progress: Progress
) -> tuple[int, list[ClipError]]:
    dataset = store.dataset
    data = store.config.data
    spec = store.config.spec
    todo = [(clip, path) for clip, path in store.my_clips(world) if not is_done(path)]
    failures: list[ClipError] = []
    if not todo:
        return 0, failures

    def decode(job: tuple[int, Path]) -> tuple[Tensor, Tensors] | ClipError:
        framing = Framing(*dataset.shape(job[0]), data.rate)
        kinds = store.choices(job[0])
        try:
            return read_sample(dataset, job[0], framing, Kinds().union(*kinds), spec)
        except ClipError as error:
            return error

    encoders = build(True)
    with closing(prefetch(decode, todo, data.workers, 2 * data.workers)) as decoded:
        for done, ((clip, path), frames) in enumerate(zip(todo, decoded, strict=True), 1):
            if isinstance(frames, ClipError):
                failures.append(frames)
                write_entry(path, {}, frames.reason)
                if data.on_error == "fail":
                    break
            else:
                pixels, files = frames
                start = dataset[clip].media.span.start
                choices = store.choices(clip)
                latents = spec.encode(pixels, encoders, choices, files, dataset.row(clip), start)
                denoised = latents.keys() & {"mean", *spec.stream_shapes(pixels.shape[1])}
                if not all(latents[name].isfinite().all() for name in denoised):
                    name = dataset[clip].media.name
                    raise UserError(f"The latents of {name} are not finite. Set ae.dtype=fp32.")
                write_entry(path, latents)
            progress("latents", done, len(todo))
    return done - len(failures), failures
