import re

from mm.config.keys import dotted_keys
from mm.config.sources import presets
from mm.loading.config import Config
from tests.support.runs import ROOT

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
TEXT = "".join(page.read_text() for page in PAGES)


def test_every_key_and_preset_is_in_the_manual():
    parts = ("ae.", "audio_ae.", "text_encoder.", "image_encoder.", "predictor.", "diffusion.")
    keys = [key for key in dotted_keys(Config) if ".path." not in key and not key.startswith(parts)]
    assert [name for name in (*keys, *presets()) if name not in TEXT] == []


def test_every_link_leads_to_a_file_and_its_heading():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\(([^)#]+)#?([^)]*)\)", page.read_text()):
            text = (page.parent / target).read_text(errors="replace")  # it may be a picture
            headings = re.findall(r"^#+ (.*)", text, re.M)
            anchors = [re.sub(r"[^\w-]", "", h.lower().replace(" ", "-")) for h in headings]
            assert not anchor or anchor in anchors, (page.name, target, anchor)
