"""Text of any length costs the tokenizer and the cleaner a bounded amount of work."""

import ftfy
import pytest
from diffusers.pipelines.wan.pipeline_wan import prompt_clean

from mm.config.registry import TEXT_ENCODERS
from tests.support.pipelines import letter_tokenizer

EVERY_ENCODER = pytest.mark.parametrize("name", list(TEXT_ENCODERS))


def config_of(name, **settings):
    return TEXT_ENCODERS[name](model_id=name, **settings)


@EVERY_ENCODER
def test_a_huge_prompt_does_not_reach_the_tokenizer(name):
    prompt = "".join(f'sign "{number}" ' for number in range(30_000))
    assert 0 < len(config_of(name).prepare(prompt)) < 40_000


@EVERY_ENCODER
def test_the_end_of_a_long_real_caption_is_kept(name):
    caption = "An extraordinarily elaborate reconstruction appears. " * 150 + 'It says "EXIT".'
    assert "EXIT" in config_of(name).prepare(caption)


@pytest.mark.parametrize(
    "caption",
    ["cats &amp;amp;amp; dogs", "<b> &amp;amp;amp; cafÃ©", "A  red\n kite &amp; a dog. " * 2000],
    ids=["escaped", "markup", "long"],
)
def test_cleaning_gives_the_tokens_that_diffusers_gives(caption):
    ours = config_of("umt5", clean=True).prepare(caption)
    tokens = letter_tokenizer()([ours, prompt_clean(caption)], truncation=True, max_length=512)
    assert tokens.input_ids[0] == tokens.input_ids[1]


@pytest.mark.parametrize("level", ["amp;", "#38;", "AMP;#x26;"])
def test_deeply_escaped_text_is_cleaned_in_a_few_passes(monkeypatch, level):
    passes = []
    fix_encoding = ftfy.fix_encoding
    monkeypatch.setattr(ftfy, "fix_encoding", lambda text: passes.append(1) or fix_encoding(text))
    assert config_of("umt5", clean=True).prepare(f"a &{level * 500}lt; b") == "a < b"
    assert 0 < len(passes) < 10
