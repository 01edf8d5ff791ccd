from pathlib import Path

from common import Row
from speed_table import LINE, line, table_in


def test_a_peer_that_was_stopped_shows_no_time_and_the_ratio_is_a_bound():
    row = Row("Task", "Peer", "s", [(1, 60), (2, 9), (3, 60)], target=2)
    assert line(row._replace(stopped=(0, 2))).split(" | ")[2:4] == [
        "Peer: stopped in 2 of 3, and otherwise 9.0 (9.0 to 9.0)",
        f"≥ {60 / 2:.2f}",
    ]
    never = line(row._replace(stopped=(0, 1, 2)))
    assert (never.split(" | ")[2], LINE.fullmatch(never)["bound"]) == ("Peer: stopped in 3 of 3", "≥ ")


def test_the_chart_can_be_drawn_from_every_line_of_the_documented_table():
    lines = table_in(Path(__file__).parents[2] / "docs/performance.md")
    assert lines
    assert [each for each in lines if not LINE.fullmatch(each)] == []
