import pytest
from hypothesis import given
from hypothesis import strategies as st

from relscene.drawing import text
from relscene.drawing.text import MAX_COLUMNS, make_display_names, measure_text, render_text_mask

SPECIAL_CHARACTERS = "aW .\\\n\0\u0301\u202e\ud800éж人ب🐴"
special_names = st.lists(st.sampled_from(SPECIAL_CHARACTERS), min_size=1, max_size=40).map("".join)


@pytest.mark.parametrize("name", ['say "hi"', "<script>", "=SUM(A1)", "it's.1"])
def test_markup_is_unchanged(name):
    assert make_display_names([name]) == {name: name}


def test_control_characters_are_escaped():
    assert list(make_display_names(["a\nb\x1b"]).values()) == [r"a\nb\x1b"]


def test_truncated_names_keep_number_and_stay_distinct():
    first, second = make_display_names(
        f"{'a' * 5000}{middle}{'z' * 5000}.12" for middle in "xy"
    ).values()
    assert first == "aaaaaaaaaaaaaaaaa…zzzzz.12"
    assert second == f"{first} (2)"


def test_missing_glyphs_are_escaped_with_one_warning(monkeypatch, caplog):
    monkeypatch.setattr(text, "SYSTEM_FONTS", ("not-installed.ttf",))
    text._warn_of_missing_font.cache_clear()
    assert make_display_names(["人.1", "马.1"]) == {"人.1": r"\u4eba.1", "马.1": r"\u9a6c.1"}
    assert caplog.text.count("install Noto Sans CJK") == 1


def test_system_font_renders_other_scripts():
    if not text._find_font("DejaVuSans.ttf"):
        pytest.skip("DejaVu Sans is not installed")
    assert make_display_names(["человек", "cafe\u0301"]) == {
        "человек": "человек",
        "cafe\u0301": "café",
    }
    assert render_text_mask("ж", 16).tobytes() != render_text_mask("ш", 16).tobytes()


@given(st.lists(special_names, max_size=4, unique=True))
def test_display_names_are_short_and_distinct(names):
    lines = list(make_display_names(names).values())
    assert len(set(lines)) == len(names)
    for line in lines:
        assert line.isprintable()
        assert len(line) <= MAX_COLUMNS + len(" (4)")
        assert render_text_mask(line, 16).width >= measure_text(line, 16)


def test_unicode_spaces_and_joiners_need_no_font(monkeypatch):
    monkeypatch.setattr(text, "SYSTEM_FONTS", ())
    name = "a\u202fb\u00a0c\u3000d\u200ce\u200df"
    assert make_display_names([name]) == {name: "a b c def"}
