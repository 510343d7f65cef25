import importlib
import pkgutil
from types import SimpleNamespace

import pytest

import benchmarks
from benchmarks import tables


@pytest.mark.parametrize("name", [module.name for module in pkgutil.iter_modules(benchmarks.__path__)])
def test_each_benchmark_can_be_imported_and_says_what_it_does(name):
    assert importlib.import_module(f"benchmarks.{name}").__doc__


def test_the_readmes_figures_are_those_of_the_manual():
    assert tables.read_table("headline") == tables.headline()


def test_a_table_is_written_in_its_place_and_can_keep_other_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "ROOT", tmp_path)
    places = (
        f"Before\n<!-- table: {name} -->\n<!-- end -->\n" for name in ("headline", "accuracy", "volumes")
    )
    (tmp_path / "README.md").write_text("".join(places))
    rows = [{"": "Default", "vnc AP": "0.804 ± 0.1"}, {"": "U-Net", "vnc AP": "0.7"}]
    tables.publish("accuracy", rows, SimpleNamespace(write=False))
    assert tables.read_table("accuracy") == []
    tables.publish("accuracy", rows, SimpleNamespace(write=True))
    tables.publish("accuracy", [{"": "Default", "vnc AP": "0.916"}], SimpleNamespace(write=True), adds=True)
    assert [row["vnc AP"] for row in tables.read_table("accuracy")] == ["0.916", "0.7"]
    assert [row["Profiles, fly"] for row in tables.read_table("headline")] == ["0.92", "", "", "0.70", "", ""]
    assert (tmp_path / "README.md").read_text().count("Before\n") == 3
