"""A caption without its trigger."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mm.common.triggers import has_trigger_word, with_class_word, with_trigger_word


@pytest.mark.parametrize(
    ("caption", "without", "replaced"),
    [
        ("zxq", "", "dog"),
        ("zxq runs", "runs", "dog runs"),
        ("zxq, sitting, grass", "sitting, grass", "dog, sitting, grass"),
        ("zxq. A beach.", "A beach.", "dog. A beach."),
        ("grass, zxq, sun", "grass, sun", "grass, dog, sun"),
        ("grass,zxq,sun", "grass,sun", "grass,dog,sun"),
        ("grass, zxq", "grass", "grass, dog"),
        ("A beach, zxq.", "A beach.", "A beach, dog."),
        ("Rain. Zxq runs.", "Rain. runs.", "Rain. dog runs."),
        ("Rain. zxq. Wind.", "Rain. Wind.", "Rain. dog. Wind."),
        ("a small zxq runs", "a small runs", "a small dog runs"),
        ("zxq's hat on zxq\u2019s head", "hat on head", "dog's hat on dog\u2019s head"),
        ("a zxq-like toy", "a like toy", "a dog-like toy"),
        ('a pet (zxq) named "zxq"', "a pet named", 'a pet (dog) named "dog"'),
        ("Rain\r\nzxq\r\nWind", "Rain\r\nWind", "Rain\r\ndog\r\nWind"),
        ("Rain, zxq\nzxq: wet\n\nWind", "Rain\nwet\n\nWind", "Rain, dog\ndog: wet\n\nWind"),
        ("zxq zxqs", "zxqs", "dog zxqs"),
        ("zxq meets Mr zxq and Zoe\u0308", "meets and", "dog meets dog and dog"),
        ("zxq\uff0c\u5728\u8dd1", "\u5728\u8dd1", "dog\uff0c\u5728\u8dd1"),
        ("\u770bzxq\u8dd1", "\u770b\u8dd1", "\u770bdog\u8dd1"),
        ("azxq and zxq2", None, None),
    ],
)
def test_the_class_word_takes_each_triggers_place(caption, without, replaced):
    triggers = ["zxq,", "Mr zxq", "Zo\u00eb"]
    assert with_class_word(caption, triggers, "") == without
    assert with_class_word(caption, triggers, "dog") == replaced


@given(st.lists(st.sampled_from(["a", "cat", "[trigger]", ",", ".", "\n", "(b)"]), max_size=8))
def test_the_trigger_goes_and_every_other_word_stays(pieces):
    caption = with_trigger_word(" ".join(pieces), "zxq")
    without = with_class_word(caption, ["zxq"], "")
    assert not has_trigger_word(without, "zxq")
    words = [piece for piece in pieces if piece in ("a", "cat", "(b)")]
    assert without.replace(",", " ").replace(".", " ").split() == words
