import re
import runpy

from mm.config.keys import dotted_keys
from mm.config.sources import presets
from mm.loading.config import Config
from tests.support.runs import ROOT

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
TEXT = "".join(page.read_text() for page in PAGES)


def test_the_reference_of_the_keys_is_current():
    script = runpy.run_path(str(ROOT / "ci/keys_reference.py"))
    is_current = script["PAGE"].read_text("utf-8") == script["reference"]()
    assert is_current, "Run: python ci/keys_reference.py"


def test_every_key_outside_the_parts_has_a_description():
    keys = dotted_keys(Config)
    sections = {name.partition(".")[0] for name in keys if "." in name}
    assert [name for name, key in keys.items() if not (key.description or name in sections)] == []


def test_every_preset_is_in_the_manual():
    assert [name for name in presets() if name not in TEXT] == []


def test_every_link_leads_to_a_file_and_its_heading():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\(([^)#]+)#?([^)]*)\)", page.read_text()):
            text = (page.parent / target).read_text(errors="replace")  # it may be a picture
            headings = re.findall(r"^#+ (.*)", text, re.M)
            anchors = [re.sub(r"[^\w-]", "", h.lower().replace(" ", "-")) for h in headings]
            assert not anchor or anchor in anchors, (page.name, target, anchor)
