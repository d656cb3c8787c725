from pathlib import Path

import pytest

from kexp.errors import KexpError
from kexp.models.supplied import rank_supplied
from kexp.models.text import read_requests

RANKED = [("linéaire", 1250.5e6), ("softmax", 7.25e6)]


def ranked(tmp_path, content, name="table.csv", **options):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [(hotspot.label, hotspot.time_ns) for hotspot in rank_supplied(tmp_path / name, **options).hotspots]


@pytest.mark.parametrize(
    "content",
    [
        "name,duration_ms\nsoftmax,7.25\nlinéaire,1250.5\n",
        "\ufeffName,Duration (ms)\r\nsoftmax,7.25\r\nlinéaire,1250.5\r\n,\r\n",
        "sep=;\nOp;Time [ms]\nsoftmax;7,25\nlinéaire;1.250,5\n".encode("cp1252"),
        "name\tduration_ms\rsoftmax\t7.25\rlinéaire\t1 250.5\r".encode("utf-16"),
        'Profile of Tuesday\n\nname,ms\nsoftmax,7.25\nlinéaire,"1,250.5"\nTotal,1257.75\n\nMade on a laptop\n',
        "Name,Self CPU %,CPU total,Self CPU\nsoftmax,1%,9s,7250µs\nlinéaire,99%,9s,1.2505s\n",
        "Time (%),Total Time (ns),Instances,Avg (ns),Name\n1,7250000,2,3625000,softmax\n99,1250500000,1,1,linéaire\n",
        "kernel,calls,avg_ms\nsoftmax,2,3.625\nlinéaire,10,125.05\n",
        "name,ms\nsoftmax,7\nlinéaire,1250.5\nname,ms\nsoftmax,0.25\n",
        "name,calls,time\n,-,ms\nsoftmax,1,7.25\nlinéaire,1,1250.5\n",
        "Kernel,Duration,Unit\nsoftmax,7250,usecond\nlinéaire,1.2505,s\n",
        "Stage,Time (ms)\n\x1b[32msoftmax\x1b[0m,7.25\nlinéaire,1250.5\nGesamt,1257.8\n",
        "op,total_flops,GB/s,time,duration_ms\nsoftmax,9,9,9,7.25\nlinéaire,1,1,1,1250.5\n",
        "name,calls,ms/call\nsoftmax,2,3.625\nlinéaire,10,125.05\n",
        "ms,name\n1257.75,All ops\n7.25,softmax\n1250.5,linéaire\n",
        '[{"name": "softmax", "durationMs": 7.25}, {"name": "linéaire", "durationMs": "1250.5"}]',
        '{"ops": [{"op": "softmax", "time_us": 7250}, {"op": "linéaire", "time_us": 1250500}]}',
        '{"name": "softmax", "ms": 7.25}\n{"name": "linéaire", "ms": 1250.5}\n',
        '{"softmax": "7.25 ms", "linéaire": "1.2505 s"}',
    ],
)
def test_a_table_gives_the_same_ranking_however_it_was_saved(tmp_path, content):
    assert ranked(tmp_path, content) == [(label, pytest.approx(time_ns)) for label, time_ns in RANKED]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("name;ms\na;1,250\n", "line 2: 1,250 can be read in two ways; give supplied.decimal"),
        ("name;ms\na;1.250\nb;980\n", "line 2: 1.250 can be read in two ways"),
        ("name;ms\na;1.5\nb;2,5\n", "line 3: 2,5 is not a number"),
        ("name,duration\na,3\n", "line 2: '3' has no unit"),
        ("name,ms\na,-3\n", "line 2: '-3' is not a duration"),
        ("name,ms\nlayer norm\nb,1\n", "line 2: '' is not a duration"),
        ("name,ms\na,1,5\n", "line 2: it has more cells than the header"),
        ("name,ms\na,3 MB\n", "none of the units"),
        ("name,ms\n", "no duration above zero"),
        ("a,b\n1,2\n", "no header with a column of names"),
        ('[{"name": "a", "ms": 1},]', "not valid JSON"),
        (b"PK\x03\x04\x00\x00", "Save it as UTF-8"),
    ],
)
def test_a_doubtful_table_is_refused_with_the_place_and_the_cause(tmp_path, content, message):
    with pytest.raises(KexpError, match=message):
        ranked(tmp_path, content)


def test_an_op_named_sum_is_not_taken_for_a_total(tmp_path):
    assert ranked(tmp_path, "name,ns\na,1\nb,2\nsum,5\n") == [("sum", 5), ("b", 2), ("a", 1)]
    assert ranked(tmp_path, "name,ns\na,1\nb,2\nsum,3\n") == [("b", 2), ("a", 1)]


def test_options_settle_what_the_table_leaves_open(tmp_path):
    assert ranked(tmp_path, "name;time\na;1,250\n", unit="us", decimal="comma") == [("a", 1250)]
    assert ranked(tmp_path, "name;time\na;1,250\n", unit="us", decimal="point") == [("a", 1_250_000)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_requests_are_the_lines_that_hold_text(tmp_path, encoding):
    (tmp_path / "requests.txt").write_bytes('Un café\r\n\r\n  two, "quoted" \r\n'.encode(encoding))
    assert read_requests(tmp_path / "requests.txt") == ["Un café", 'two, "quoted"']


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("text", ["\u20ac", "5 \u20ac", "\u00e9", "a", "\u201cna\u00efve\u201d \u00b5s"])
def test_a_short_file_is_read_as_it_was_written(tmp_path, text, encoding):
    (tmp_path / "requests.txt").write_bytes(text.encode(encoding))
    assert read_requests(tmp_path / "requests.txt") == [text]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        *(("".encode(encoding), "holds no request") for encoding in ("utf-8", "utf-8-sig", "utf-16")),
        ("\u3053\u3093\u306b\u3061\u306f\u3001\u4e16\u754c\u3002".encode("shift_jis"), "Save it as UTF-8"),
        ("no mark".encode("utf-16-le"), "Save it as UTF-8"),
    ],
)
def test_a_blank_file_or_one_in_another_encoding_is_refused(tmp_path, content, message):
    (tmp_path / "requests.txt").write_bytes(content)
    with pytest.raises(KexpError, match=message):
        read_requests(tmp_path / "requests.txt")


def test_a_file_without_an_end_is_refused():
    with pytest.raises(KexpError, match="larger than 64 MiB"):
        rank_supplied(Path("/dev/zero"))
