from xml.etree import ElementTree

import sketchtune
from sketchtune.report.text import duration, printable
from tests.records import HALVE, HOSTILE


def test_a_result_shows_its_speed_and_program_and_its_names_stay_text():
    result = sketchtune.tune(HALVE, trials=1, name=HOSTILE, database=None, progress=False)
    shown = ElementTree.fromstring(result._repr_html_())
    cells = {th.text: td.text for th, td in zip(shown.iter("th"), shown.iter("td"))}
    assert cells["workload"] == printable(HOSTILE)
    assert (cells["time"], cells["trials"]) == (duration(result.latency), "1")
    assert sketchtune.parse(next(shown.iter("pre")).text) == result.schedule.func
