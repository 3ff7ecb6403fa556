import locale
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mm
from mm.common.errors import nearest
from mm.common.files import MIB, replacing
from mm.common.text import decode_text, open_text, read_text

LINES = st.lists(st.text(st.characters(codec="utf-8", exclude_categories=["Cc", "Cf"])), max_size=4)


@given(
    LINES,
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
    st.sampled_from(["\n", "\r\n", "\r"]),
)
def test_text_reads_the_same_however_it_was_saved(lines, encoding, end):
    lines = ["first", *lines]
    assert decode_text(end.join(lines).encode(encoding), "x") == "\n".join(lines)


CAPTIONS = [
    ("café au lait", "cp1252"),
    ("żółta łódź", "cp1250"),
    ("кот", "cp1251"),
    ("犬が走る", "cp932"),
    ("一只狗在跑", "gbk"),
    ("แมว", "cp874"),
]


def streamed(path, code_page=None):
    with open_text(path, code_page) as file:
        return file.read()


def whole(path, code_page=None):
    return read_text(path, 64 * MIB, code_page)


READERS = pytest.mark.parametrize("read", [streamed, whole])
ANY_TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff"))
# UTF-8 that is also valid cp1252, or that claims or seems to be in another encoding.
MISLEADING = st.lists(st.sampled_from([*"Ã©Â£€™¤§×÷¿ÿþ\x1b\x7f", "+/v8", "coding: cp1252 "]))


@settings(max_examples=200)
@given(
    ANY_TEXT | MISLEADING.map("".join),
    st.sampled_from([1, 300]),
    st.sampled_from([None, "cp1252", "cp1251", "gbk"]),
)
def test_valid_utf8_is_never_misread_or_refused(text, repeats, code_page):
    assert decode_text((text * repeats).encode(), "x", code_page) == text * repeats


@READERS
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("text", ["", "a", "é", "😊", "狗", "¯\\_(ツ)_/¯ ★→∑\n"])
def test_short_unicode_files(tmp_path, read, text, encoding):
    (tmp_path / "a").write_bytes(text.encode(encoding))
    assert read(tmp_path / "a") == text


@READERS
@pytest.mark.parametrize(("text", "code_page"), CAPTIONS)
def test_a_code_page_is_read_only_when_it_is_named(tmp_path, read, text, code_page):
    (path := tmp_path / "a.txt").write_bytes(f"first\r\n{text}".encode(code_page))
    with pytest.raises(mm.UserError, match="a.txt, line 2.*UTF-8.*data.encoding"):
        read(path, "utf_8")
    with pytest.raises(mm.UserError, match=r"a.txt, line 2.*UTF-8\.$"):
        read(path)
    assert read(path, code_page) == f"first\n{text}"


@pytest.mark.parametrize(("text", "code_page"), CAPTIONS)
def test_windows_defaults_to_its_code_page_and_stores_it(tmp_path, monkeypatch, text, code_page):
    (path := tmp_path / "c.yaml").write_bytes(f"data:\n  trigger: {text}".encode(code_page))
    monkeypatch.setattr(locale, "getencoding", lambda: code_page)
    assert mm.load_config({}).as_tree()["data"]["encoding"] == "utf_8"
    monkeypatch.setattr("mm.common.text.sys", SimpleNamespace(platform="win32"))
    stored = mm.load_config(path).as_tree()["data"]
    assert (stored["trigger"], stored["encoding"]) == (text, code_page)


@READERS
@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", ["a dog", "café\r\n", "собака бежит", "一只狗\n在跑\n"])
def test_utf16_without_a_bom_is_refused(tmp_path, read, text, encoding):
    (tmp_path / "a.txt").write_bytes(text.encode(encoding))
    with pytest.raises(mm.UserError, match="a.txt.*Save it as UTF-8"):
        read(tmp_path / "a.txt")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("shift", range(4))
def test_blocks_split_no_character(tmp_path, encoding, shift):
    text = "a" * shift + "😊😊😊😊狗😊😊😊\n" * 70_000
    (tmp_path / "a").write_bytes(("\ufeff" * ("16" in encoding) + text).encode(encoding))
    assert streamed(tmp_path / "a") == text


def test_the_end_of_a_large_file_counts_too(tmp_path):
    path, rows = tmp_path / "a.csv", "a.mp4,a dog runs\n" * 100_000
    path.write_bytes((rows + "café").encode("cp1252"))
    assert streamed(path, "cp1252") == rows + "café"
    path.write_bytes(("thé" + rows).encode() + "café".encode("cp1252"))
    with pytest.raises(mm.UserError, match="a.csv, line 100001.*UTF-8"):
        streamed(path)
    path.write_bytes(rows.encode("utf-16")[:-1])
    with pytest.raises(mm.UserError, match="a.csv.*not valid Unicode"):
        streamed(path)


@given(st.integers(1, 500), st.integers(1, 40), st.integers(0, 1))
def test_suggested_values_are_valid_and_near(value, step, offset):
    numbers = [int(word) for word in nearest(value, step, offset).split(" or ")]
    assert all(n > 0 and (n - offset) % step == 0 and abs(n - value) <= step for n in numbers)


def test_a_failed_write_leaves_the_old_file(tmp_path):
    (tmp_path / "a").write_text("old")
    with pytest.raises(KeyError), replacing(tmp_path / "a") as scratch:
        scratch.write_text("new")
        raise KeyError
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
