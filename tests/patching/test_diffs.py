"""Reading patches and merging them."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.sandbox import NUMBERS, diff, edit
from vllm_overlay.errors import OverlayError
from vllm_overlay.patching.diff import parse_patch
from vllm_overlay.patching.merge import merge

PATH = "vllm/one.py"
CLEAN = "Description: one\n two\nTest: tests\n\n" + diff(PATH, "a\n\nb\nc\n", "a\n\nB\nc\n")


def merged(pristine=NUMBERS, **diffs):
    patches = [parse_patch(name, text.encode()) for name, text in diffs.items()]
    return merge(PATH, pristine.encode(), patches).decode()


def change(old, new):
    return edit(PATH, old, new)


@settings(derandomize=True, deadline=None, database=None)
@given(*[st.lists(st.sampled_from(["a\n", "b\n", "\n", "-- a/x\n", "++ b/x\n", "@@\n"]), max_size=25)] * 2)
def test_any_diff_turns_its_old_text_into_its_new(old, new):
    old, new = "".join(old), "".join([*new, "end\n"])
    assert merged(old, only=diff(PATH, old, new)) == new


def test_insertions_at_one_place_go_in_order_of_name():
    result = merged(
        z=change("n5 =", "a = 0\nn5 ="), a=change("n5 =", "z = 0\nn5 ="), m=change("n5 =", "m5 =")
    )
    assert result == NUMBERS.replace("n5 =", "z = 0\na = 0\nm5 =")


def test_a_patch_may_change_the_context_lines_of_another():
    result = merged(a=change("n5 =", "m5 ="), b=change("n6 =", "m6 ="))
    assert result == NUMBERS.replace("n5 =", "m5 =").replace("n6 =", "m6 =")


@pytest.mark.parametrize("other", [change("n6 =", "new = 0\nn6 ="), change("n7 = 7\nn8 = 8\n", "")])
def test_a_change_inside_lines_that_another_patch_replaces_names_both(other):
    with pytest.raises(OverlayError, match=r"wide\.patch and narrow\.patch both change"):
        merged(wide=change("n5 = 5\nn6 = 6\nn7 = 7\n", "x = 0\n"), narrow=other)


def test_a_hunk_that_moved_fits_only_if_it_has_one_place():
    assert merged("new\na\n\nb\nc\n", only=CLEAN) == "new\na\n\nB\nc\n"
    with pytest.raises(OverlayError, match="does not fit"):
        merged("new\n" + "a\n\nb\nc\n" * 2, only=CLEAN)


def test_a_last_line_without_a_newline():
    text = f"--- a/{PATH}\n+++ b/{PATH}\n@@ -1 +1 @@\n-a\n\\ No newline at end of file\n+b\n"
    assert merged("a", only=text) == "b\n"


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace("\n", "\r\n"),
        "\ufeff" + CLEAN,
        CLEAN.replace("\n \n", "\n\n"),
        CLEAN.rstrip(),
        CLEAN + "\n\n",
        CLEAN.replace("--- a", f"diff --git a/{PATH} b/{PATH}\nindex 1..2 100644\n--- a"),
        CLEAN.replace(".py\n", ".py\t2026-01-01 00:00:00\n"),
    ],
    ids=["crlf", "bom", "stripped", "no-newline", "blank-lines", "git", "dates"],
)
def test_a_patch_reads_the_same_however_it_was_saved(saved):
    patch = parse_patch("only", saved.encode())
    assert patch == parse_patch("only", CLEAN.encode())
    assert patch.fields == {"Description": "one two", "Test": "tests"}


@pytest.mark.parametrize(
    "text",
    [
        "Description: nothing follows\n",
        CLEAN.removesuffix(" c\n"),
        CLEAN.replace("+B\n", "+B\n+uncounted\n"),
        CLEAN + "+uncounted\n",
        CLEAN.replace(PATH, "vllm/../torch/one.py"),
        CLEAN.replace(f"a/{PATH}", "/dev/null"),
    ],
    ids=["empty", "cut-short", "miscounted", "trailing", "outside", "new-file"],
)
def test_a_malformed_patch_is_named(text):
    with pytest.raises(OverlayError, match=r"only\.patch is malformed at line \d"):
        parse_patch("only", text.encode())
