import pytest

from relscene.datasets import open_dataset
from relscene.errors import DataError

HEADER = (
    "image,subject,subject_x1,subject_y1,subject_x2,subject_y2,"
    "predicate,object,object_x1,object_y1,object_x2,object_y2"
)
ROW = "a.jpg,person,1,2,30,40,ride,horse,5,6,70,80"


@pytest.fixture
def read_csv(tmp_path):
    def write_and_open(*lines, encoding="utf-8"):
        path = tmp_path / "a.csv"
        path.write_text("\n".join(lines), encoding)
        return open_dataset(path)

    return write_and_open


def map_lines(transform):
    return lambda text: "\n".join(map(transform, text.splitlines()))


def use_semicolons(text):
    return text.replace(",", ";")


VARIANTS = {
    "semicolons": use_semicolons,
    "tabs": lambda text: text.replace(",", "\t"),
    "bars": lambda text: text.replace(",", "|"),
    "old Mac line ends": lambda text: text.replace("\n", "\r"),
    "spaces": lambda text: text.replace(",", " , "),
    "quotes": map_lines(lambda line: ",".join(f'"{cell}"' for cell in line.split(","))),
    "columns reversed": map_lines(lambda line: ",".join(line.split(",")[::-1])),
    "trailing separator": map_lines(lambda line: f"{line},"),
    "title rows": lambda text: f'My "image" labels, 2024\n\n{text}',
    "separator line": lambda text: f"sep=;\n{use_semicolons(text)}",
    "empty rows": lambda text: text.replace("\n", "\n\n,,,\n  \n"),
    "footnote": lambda text: f"{text}Checked on Monday\n",
    "repeated header": lambda text: text.replace("2.jpg", text.splitlines()[0] + "\n2.jpg"),
    "concatenated": lambda text: text.replace("2.jpg", "\ufeff" + text.splitlines()[0] + "\n2.jpg"),
    "titles as words": lambda text: text.replace("subject_x1", "Subject X-Min"),
    "other titles": lambda text: text.replace("image", "File Name").replace(
        "predicate", "RELATION"
    ),
    "letter case": lambda text: text.replace("person", "Person", 1),
    "no-break space": lambda text: text.replace("next to", "next\N{NO-BREAK SPACE}to"),
    "decimal comma": lambda text: use_semicolons(text).replace("128", "128,0"),
    "thousands point": lambda text: (
        use_semicolons(text).replace("1024", "1.024").replace("96", "96,0")
    ),
    "thousands point in a size alone": lambda text: text.replace("jpg,1024", "jpg,1.024"),
    "thousands comma": lambda text: text.replace("1024", '"1,024"'),
    "thousands space": lambda text: text.replace("1024", "1\N{NARROW NO-BREAK SPACE}024"),
    "exponent": lambda text: text.replace("128", "1.28E+02"),
    "full-width digits": lambda text: text.replace("128", "１２８"),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_common_variants_give_the_same_graphs(variant, write_sample, scenes, summarize_graphs):
    path = write_sample("csv")
    path.write_text(VARIANTS[variant](path.read_text()), "utf-8", newline="")
    assert summarize_graphs(open_dataset(path).graphs) == summarize_graphs(scenes)


def test_excel_unicode_text(write_sample, scenes, summarize_graphs):
    path = write_sample("csv")
    text_path = path.with_suffix(".txt")
    text_path.write_text(path.read_text().replace(",", "\t"), "utf-16", newline="\r\n")
    assert summarize_graphs(open_dataset(text_path).graphs) == summarize_graphs(scenes)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (ROW.replace("30", "n/a"), "subject_x2 must be a number, not 'n/a'"),
        (ROW.replace("30", "nan"), "subject_x2 must be a number"),
        (ROW.replace("30", "1e999"), "subject_x2 must be a number"),
        (ROW.replace("30", ""), "subject_x2 is empty"),
        (ROW.replace("30", "30,5"), "13 cells under 12 columns"),
        (ROW.replace("70", "3"), "the object's box .* has a negative size"),
        (ROW.replace("ride", ""), "predicate is empty"),
        (ROW.replace("a.jpg", ""), "image is empty"),
        (ROW.replace("ride", '"ride'), "unexpected end of data; check this row's quotes"),
        (ROW.replace("ride", "x" * 200_000), "field larger than field limit"),
        (ROW.replace("horse", '""""'), "object is a ditto mark"),
        (ROW.replace("70", "1.200"), r"object_x2 is 1\.200, which could be 1\.2 or 1200"),
        ("\n".join([ROW.replace("ride", '"')] * 2), "a quoted cell extends to line 5"),
        ('a.jpg,"big dog,0,0,9,9\nb.jpg,tv 24",0,0,9,9', "a quoted cell extends to line 5"),
        ("," * 1_100_000, "exceeds the limit of 1,048,576 characters"),
        ("Total,,1,2,30,40,,,5,6,70,80", "subject is empty, but has a box"),
    ],
    ids=lambda value: value[:30],
)
def test_invalid_row_is_rejected_with_its_line_number(read_csv, row, message):
    with pytest.raises(DataError, match=rf"a\.csv, line 4: {message}"):
        read_csv("Title", HEADER, ROW, row, ROW)


def test_ambiguous_number_is_rejected_unless_other_cells_resolve_it(read_csv):
    lines = [use_semicolons(line) for line in (HEADER, ROW.replace("70", "70.125"))]
    with pytest.raises(DataError, match=r"object_x2 is 70\.125, which could be 70\.125 or 70125"):
        read_csv(*lines)
    assert (
        read_csv(*lines, use_semicolons(ROW).replace("30", "30.5")).graphs[0].boxes[1, 2] == 70.125
    )
    assert read_csv(HEADER, ROW.replace("70", "70.125")).graphs[0].boxes[1, 2] == 70.125


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["image,subject,predicate,object", "a.jpg,a,on,b"], "line 1: .* columns subject_x1"),
        ([ROW], "no header has the columns image"),
        ([f"{HEADER},photo", ROW], "2 columns map to image"),
        ([HEADER], "contains no images"),
        ([f"{HEADER},width", f"{ROW},90", f"{ROW},91"], "line 3: width is 91, but 90"),
        ([f"{HEADER},score", f"{ROW},0.5", ROW], "relation 1 has no score"),
    ],
)
def test_invalid_table_is_rejected(read_csv, lines, message):
    with pytest.raises(DataError, match=message):
        read_csv(*lines)


def test_code_page_is_not_guessed(read_csv):
    with pytest.raises(DataError, match=r"near .*caf.*save it as UTF-8"):
        read_csv(HEADER, ROW.replace("horse", "café"), encoding="cp1252")


def test_unrelated_objects_empty_images_and_interleaved_rows(read_csv):
    first, second = read_csv(HEADER, ROW, "b.png", "a.jpg,tree,0,0,9,9").graphs
    assert (first.labels, first.predicates) == (("person", "horse", "tree"), ("ride",))
    assert (second.image, second.labels) == ("b.png", ())


def test_ids_distinguish_equal_boxes(read_csv):
    header = f"{HEADER},subject_id,object_id"
    [graph] = read_csv(header, f"{ROW},ann,h", f"{ROW},bob,h", ROW).graphs
    assert graph.pairs.tolist() == [[0, 1], [2, 1], [0, 1]]
    with pytest.raises(
        DataError, match="line 3: its person differs from the same object in line 2"
    ):
        read_csv(header, f"{ROW},1,2", f"{ROW.replace('30', '31')},1.0,2")


def test_spelling_variants_are_merged_and_reported(read_csv):
    rows = [ROW.replace("horse", name) for name in ("café", "cafe\u0301", "CAFÉ")]
    dataset = read_csv(HEADER, *rows, ROW.replace("ride", "Ride"))
    assert dataset.graphs[0].labels == ("person", "café", "horse")
    assert [issue.cause for issue in dataset.problems] == ["'Ride' is read as 'ride'"]


def test_multiline_note_is_accepted_but_merged_rows_are_not(read_csv):
    header = f"{HEADER},notes"
    [graph] = read_csv(header, f'{ROW},"blurry, dark\nchecked, twice"', ROW).graphs
    assert len(graph.relations) == 2
    with pytest.raises(DataError, match="line 2: a quoted cell extends to line 3"):
        read_csv(header, f'{ROW},"', f'{ROW},"')


def test_score_with_three_decimals_is_unambiguous(read_csv):
    [graph] = read_csv(f"{HEADER},score", f"{ROW},1.000").graphs
    assert graph.relation_scores.tolist() == [1]


@pytest.mark.parametrize(
    "cell", ["brown; tall", '"brown,tall,"', "brown|tall", "\"['brown', 'tall']\""]
)
def test_attribute_cell_formats(read_csv, cell):
    [graph] = read_csv(f"{HEADER},Object Attributes", ROW, f"{ROW},{cell}").graphs
    assert graph.attributes == ((), ("brown", "tall"))


def test_header_over_the_length_limit_is_rejected(read_csv):
    with pytest.raises(DataError, match="line 1: the header exceeds the limit of 32,768"):
        read_csv(HEADER + ",note" * 7000 + ",score", ROW + "," * 7000 + ",0.5")
