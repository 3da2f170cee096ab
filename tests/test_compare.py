"""A tiny study in two of the paper's boxes, its tables, and its report in a browser."""

import html
import json
import os
import re
import shutil
import subprocess
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import cgan_jax
import verification
from cgan_jax import published
from cgan_jax.family import CGAN
from downscaling import InputError
from downscaling.cli.commands import main, read_study
from downscaling.config import read_config
from downscaling.data.cooper_regions import CORNERS, SIDE
from downscaling.experiment.comparison import ComparedModel, name_workdirs
from downscaling.forecasting.members import MemberProgram
from tests.helpers import ROOT, TINY, as_region

MARKUP = "<img src=x onerror=alert(1)>$_$"
STUDY = """
from downscaling.config import Run

def get_runs():
    runs = {{name: Run("cgan", "configs/own_region.py", {{"data.paths": f"{folder}/{{name}}.nc"}}) for name in {names}}}
    return runs | {{"again": runs["uk"]._replace(changes=runs["uk"].changes | {{"seed": 1}})}}
"""
PROBE = """<script>addEventListener("load", () => { document.body.textContent = JSON.stringify({
  widths: [...document.images].map(image => image.naturalWidth),
  requests: performance.getEntriesByType("resource").map(entry => entry.name),
  overflow: document.documentElement.scrollWidth - document.documentElement.clientWidth,
  summary: document.getElementById("summary").getBoundingClientRect().top,
  scripts: document.scripts.length,
  text: document.body.innerText}) })</script>"""


def placed(weather, name):
    dataset = weather.rename(cape=f"a{MARKUP}").drop_attrs(deep=False).assign_attrs(period_hours=1.0)
    for axis, corner in zip(("lat", "lon"), CORNERS[name], strict=True):
        for key in axis, f"{axis}_coarse":
            size = dataset[key].size
            dataset[key] = dataset[key].copy(data=corner + SIDE * (np.arange(size) + 0.5) / size)
    return dataset


def as_coopers():
    """Lets these tiny generators stand for the published model."""
    return mock.patch.object(
        published, "COOPER_MODEL", "the tapered generator, trained with no critic and so not as a GAN"
    )


@pytest.fixture(scope="module")
def study(_weather, tmp_path_factory):
    folder, uk = tmp_path_factory.mktemp("study"), placed(_weather, "uk")
    portland = placed(_weather, "portland").copy(deep=True)
    portland["precipitation"][:] = portland["precipitation"].values[::-1] * 2
    datasets = {"uk": uk, "portland": portland, "uk_hres": uk.assign(cp=uk["cp"].copy(data=uk["cp"] * 2))}
    in_metres = (uk["precipitation"] / 1000).assign_attrs(units="m")  # Its own forecast must then be converted.
    datasets["uk_gmted2010"] = uk.assign(elevation=uk["elevation"][::-1].variable, precipitation=in_metres)
    for name, dataset in datasets.items():
        dataset.to_netcdf(folder / f"{name}.nc")
    (folder / "study.py").write_text(STUDY.format(folder=folder, names=list(datasets)))
    options = *TINY[1:], "--config.train.steps=1", "--config.train.calibration_fields=0"
    options += ("--config.evaluate.baselines=zeros,glm",)
    with as_coopers():
        assert main(["study", f"--config={folder}/study.py", f"--workdir={folder}", *options]) == 0
    return folder


def table(study, name, keys="model"):
    return pd.read_csv(study / f"comparison/{name}.csv", index_col=keys)


@pytest.mark.parametrize(
    ("row", "region", "inputs"),
    [
        ("uk", "uk", "uk"),
        ("uk", "portland", "portland"),
        ("uk_hres", "uk", "uk"),
        ("uk_hres_own_inputs", "uk", "uk_hres"),
        ("uk_gmted2010", "uk", "uk_gmted2010"),
    ],
)
def test_each_entry_is_the_score_of_that_model_from_the_right_inputs(study, row, region, inputs):
    period = xr.load_dataset(study / f"{inputs}.nc").isel(time=slice(32, None))
    members = cgan_jax.load(study / row.removesuffix("_own_inputs")).sample(period, 5, 0)["precipitation"].values
    expected = np.nanmean(verification.crps(members, period["precipitation"].values, axis=1))
    expected *= 1000 if period["precipitation"].units == "m" else 1
    assert table(study, "table2_crps").loc[row, region] == pytest.approx(expected, rel=1e-5)


def test_the_tables_group_terrains_and_seeds_and_show_the_published_figures(study):
    crps, terrains = table(study, "table2_crps"), table(study, "table6_orography", ["region", "model"])
    runs = table(study, "table7_repeats", ["region", "model"]).loc["uk"]
    assert list(terrains.loc["uk"].index) == ["uk", "uk_gmted2010"] and list(runs.index) == ["uk", "again"]
    assert runs.loc["again", "crps_difference"] == pytest.approx(
        runs["crps"].diff().iloc[1], abs=1e-5 * runs["crps"].max()
    )
    rows = ["uk", "portland", "uk_hres", "uk_hres_own_inputs", "again", "zeros"]
    assert crps.loc[rows, "uk_published"].tolist() == [0.097, 0.231, 0.096, 0.086, 0.094, 0.131]
    assert runs["ralsd_last_half_published"].tolist() == [2.011, 1.018] and np.isnan(crps.loc["glm", "uk_published"])
    members, obs = (
        xr.load_dataset(study / path)["precipitation"].values for path in ("again/forecasts/uk.nc", "uk.nc")
    )
    assert runs.loc["again", "ralsd_last_half"] == pytest.approx(
        float(verification.ralsd(members[4:].swapaxes(0, 1), obs[36:])), 1e-4
    )
    assert not (study / "comparison/forecasts/uk/uk.nc").exists()  # It has that one itself.


def test_the_published_figures_stand_only_beside_the_published_model(study, tmp_path):
    assert main(["compare", str(study / "uk"), f"--output={tmp_path}/comparison"]) == 0
    assert table(tmp_path, "table2_crps")["uk_published"].isna().all()
    assert "trained with no critic" in (tmp_path / "comparison/report.html").read_text()
    described = {name: CGAN.describe(**read_config(name).sections) for name in ("uk", "uk:demo", "own_region")}
    assert [name for name in described if described[name] == published.COOPER_MODEL] == ["uk"]


def test_the_report_opens_in_a_browser_with_names_as_text_and_nothing_drawn_again(study, tmp_path, monkeypatch):
    monkeypatch.setattr(MemberProgram, "blocks", lambda *a, **k: pytest.fail("A forecast was drawn again."))
    output = shutil.copytree(study / "comparison", study / "comparison-again")
    stranger = shutil.copytree(ROOT / "tests/fixtures/format-1/model", tmp_path / f"={MARKUP}")
    (output / "figures").mkdir(), (output / "figures/mine.pdf").touch()
    command = ["compare", *(str(path) for path in (study / "uk", study / "portland", stranger)), f"--output={output}"]
    with as_coopers():
        assert (
            main([*command, *(f"--config.evaluate.{o}" for o in ("figures=pdf", "baselines=glm", "thresholds=1"))]) == 0
        )
    figures = {path.name: path.read_bytes() for path in (output / "figures").glob("[!.]*")}
    assert figures.pop("mine.pdf") == b"" and all(content.startswith(b"%PDF") for content in figures.values())
    assert len(figures) == 2 + 2 * 8

    if not (browser := shutil.which("chromium")):
        pytest.skip("chromium is not on the PATH")
    (tmp_path / "probed.html").write_text((output / "report.html").read_text() + PROBE)
    flags = "headless disable-gpu no-first-run disable-background-networking disable-component-update disable-sync"
    flags += " disable-quic dump-dom window-size=600,900" + " no-sandbox" * (os.geteuid() == 0)
    arguments = [*(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path}/profile"]
    dom = subprocess.run(
        [browser, *arguments, f"file://{tmp_path}/probed.html"], capture_output=True, timeout=100
    ).stdout
    page = json.loads(html.unescape(re.search("<body>(.*)</body>", dom.decode(), re.DOTALL)[1]))
    assert len(page["widths"]) == len(figures) and min(page["widths"]) > 300
    assert not page["requests"] and page["scripts"] == 1 and page["overflow"] <= 0 and page["summary"] < 400
    assert f"a{MARKUP}" in page["text"] and "is not tested in uk" in page["text"] and "published: 0.097" in page["text"]


def test_times_that_a_model_has_seen_are_left_out_for_all(study, tmp_path):
    model = shutil.copytree(study / "again/model", tmp_path / "peeker")
    description, stamps = (
        json.loads((model / "model.json").read_text()),
        as_region(xr.load_dataset(study / "uk.nc")).stamps,
    )
    description["history"]["dates_seen"]["uk"] = {"train": [stamps[0], stamps[32]], "validation": list(stamps[33:35])}
    (model / "model.json").write_text(json.dumps(description))
    assert main(["compare", str(study / "uk"), str(model), f"--output={tmp_path}/out"]) == 0
    members, obs = (xr.load_dataset(study / path)["precipitation"].values for path in ("uk/forecasts/uk.nc", "uk.nc"))
    score = pd.read_csv(tmp_path / "out/table2_crps.csv", index_col="model").loc["uk", "uk"]
    assert score == pytest.approx(np.nanmean(verification.crps(members[3:], obs[35:], axis=1)), rel=1e-5)
    far_away = as_region(xr.load_dataset(study / "portland.nc"))[32:]
    assert ComparedModel("peeker", cgan_jax.load(model), None).has_seen(far_away).tolist() == [True] + [False] * 7


def test_what_an_earlier_model_left_never_passes_for_that_of_its_successor(study, tmp_path):
    model, output = shutil.copytree(study / "again/model", tmp_path / "latest"), tmp_path / "out"
    command = ["compare", str(study / "uk"), str(model), f"--output={output}"]

    def crps():
        assert main(command) == 0
        return pd.read_csv(output / "table2_crps.csv", index_col="model")["uk"]

    first, record = crps(), (output / "comparison.json").read_text()
    assert main([*command[:2], command[3], "--config.evaluate.forecasts=a=nowhere.nc"]) == 1
    assert (output / "comparison.json").read_text() == record  # It still names the models of the results.
    shutil.copytree(study / "uk/model", model, dirs_exist_ok=True)
    with mock.patch.object(MemberProgram, "blocks", side_effect=KeyboardInterrupt):
        assert main(command) == 130
    assert not [*output.glob("*.csv"), *output.glob("*.html")]
    assert first["latest"] != first["uk"] == crps()["latest"]


def test_a_comparison_overwrites_nothing_else(study, tmp_path, capsys):
    (tmp_path / "comparison.json").write_text('{"format_version": 1}')
    record = shutil.copytree(study / "uk", study / "changed") / "config.json"
    record.write_text(re.sub(r'"train": "\w{20}"', '"train": "other"', record.read_text()))
    for arguments, words in [
        (
            [shutil.copytree(study / "uk", study / "new"), f"--output={study}/comparison"],
            "a comparison of other models",
        ),
        ([study / "uk", f"--output={study}/portland"], "holds other files"),
        ([study / "uk", f"--output={tmp_path}"], "holds other files"),
        ([study / "changed"], "has changed since it was trained"),
        ([study / "uk", "--config.train.steps=3"], "has no effect"),
        ([study / "uk", "--config.evaluate.ablation=seed=1"], "trains no ablation"),
        ([study / "uk/model"], "only a model"),
        ([study / "nothing"], "no folder"),
    ]:
        assert main(["compare", *map(str, arguments)]) == 1 and words in capsys.readouterr().err


def test_names_tell_work_directories_apart_and_are_safe_in_a_spreadsheet(tmp_path):
    paths = [tmp_path / name for name in ("a/run", "b/run", "a/run/", "=1+1", "a/glm", "c/model")]
    assert list(name_workdirs(paths)) == ["a-run", "b-run", "1_1", "a-glm", "c"]


@pytest.mark.parametrize("variant", ["", ":demo"])
def test_the_papers_study_has_twelve_different_models(variant):
    runs = read_study(f"configs/cooper_study.py{variant}", {"seed": "5"}, None).runs
    with pytest.raises(InputError, match="portland and portland_repeat"):
        read_study(f"configs/cooper_study.py{variant}", {"seed": "1"}, None)
    assert len({json.dumps(config.to_dict()) for config in runs.values()}) == 12
    if not variant:
        assert {(c.settings.sample.times, c.settings.sample.members) for c in runs.values()} == {(256, 50)}
        assert (
            runs["all_regions"].settings.data.test == "2020,portland=2021" and runs["uk"].settings.data.test == "2020"
        )
