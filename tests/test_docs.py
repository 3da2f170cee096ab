"""The docs' examples and commands run as they are printed, in a folder with the files that they name."""

import contextlib
import importlib
import pkgutil
import re
import shlex
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import downscaling
from downscaling import train
from downscaling.data import synthetic
from tests.diffusion.test_command import TINY as TINY_DIFFUSION
from tests.helpers import ROOT, TINY
from tests.providers import writers

PAGES = {path.stem: path for path in [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]}
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
# These need data that the project cannot ship, or take minutes by design, and so stop once their config is checked.
NOT_AT_HAND = ":demo|cooper|ukcp18|uk.py|iberia|meteoswiss|imerg|sewaa"
QUICK = ("--config.evaluate.baselines=zeros", "--config.evaluate.figures=none", "--config.sample.times=4")
SHORT = ("--config.train.steps=2", "--config.train.checkpoints=1", "--config.train.calibration_fields=8", *QUICK)
SMALL = {
    "configs/own_region.py": (*TINY[1:], *SHORT),
    "configs/own_region_diffusion.py": (
        *(f"--config.{k}={v}" for k, v in TINY_DIFFUSION.items() if k.startswith("model")),
        *SHORT,
        "--config.sample.members=2",
        "--config.train.validation_times=2",
    ),
    "prepare": ("--config.grid.resolution=0.1", "--config.grid.factor=2", "--workers=1"),
    "--config.sampler.method=euler_maruyama": ("--config.sampler.steps=2",),
}


class Checked(BaseException):
    pass


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page].read_text(), re.DOTALL)


def commands(page):
    """Without their optional parts."""
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [words for line in lines if (words := shlex.split(re.sub(r" \[.*?\]", "", line), comments=True))]


def run(words):
    _, _, module, *arguments = ["my_region.nc" if word == "FILE..." else word for word in words]
    main = importlib.import_module("downscaling.__main__" if module == "downscaling" else module).main
    return main(
        [
            *arguments,
            *(flag for key in SMALL if key in arguments or f"--config={key}" in arguments for flag in SMALL[key]),
        ]
    )


def train_briefly(data, config, overrides=None):
    flags = SMALL["configs/own_region.py"] if config == "own_region" else (*SHORT, "--config.sample.members=5")
    return train(
        data, config, overrides=(overrides or {}) | dict(f.removeprefix("--config.").split("=") for f in flags)
    )


def write_providers_files(folder):
    hours, rng = pd.date_range("2018-01-01T01", periods=24, freq="h"), np.random.default_rng(0)
    for name in "nimrod", "era5/uk":
        (folder / name).mkdir(parents=True)
    writers.radar_day(folder / "nimrod/1.tar", "2018-01-01", lambda time, lon, lat: time.hour % 5 + 0 * lon)
    fields = {name: rng.uniform(1, 2, (24, 9, 9)) for name in ("sp", "tcwv", "u", "v")}
    era5 = writers.era5(hours, tp=np.arange(24)[:, None, None] % 5 / 1000, **fields)
    era5 = era5.assign(era5[["u", "v"]].expand_dims(pressure_level=[700.0]))
    era5["pressure_level"].attrs["units"] = "hPa"
    era5.to_netcdf(folder / "era5/uk/era5.nc")
    return era5


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """What the later pages take for granted: a region's files, and a model of each family."""
    folder = tmp_path_factory.mktemp("docs")
    region = synthetic.make_region("coast", 420, coarse_shape=(5, 6), factor=2)
    future = region.assign_coords(time=region["time"] + np.timedelta64(30_000, "D"))
    inputs = {"today": region.isel(time=[-2, -1]), "historical": region, "future": future.isel(time=slice(9))}
    for name, dataset in inputs.items():
        dataset.drop_vars("precipitation").to_netcdf(folder / f"{name}.nc")
    for name in "my_region", "observations":
        region.to_netcdf(folder / f"{name}.nc")
    region.assign_coords({name: region[name] + 1 for name in ("lat", "lat_coarse")}).to_netcdf(folder / "new_region.nc")
    region["precipitation"][:9].expand_dims(member=2).to_netcdf(folder / "forecast.nc")
    write_providers_files(folder / "raw")
    with contextlib.chdir(folder):
        assert [run(words) for words in commands("training")[:2]] == [0, 0]
    for name, config in ("cgan", "own_region"), ("diffusion", "own_region_diffusion"):
        (folder / "runs" / name).symlink_to(f"{config}-my_region")
    return folder


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "(?:sh|python)") and page != "own-region"])
def test_the_commands_and_examples_run(page, trained, tmp_path, monkeypatch):
    def stop(*_):
        raise Checked

    shutil.copytree(trained, tmp_path, symlinks=True, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    for words in (words for words in commands(page) if words[0] == "python" and not words[2].startswith("benchmarks")):
        if re.search(NOT_AT_HAND, " ".join(words)):
            with monkeypatch.context() as patch, pytest.raises(Checked):
                for name in (
                    "cli.require_inputs",
                    "cli._forecast",
                    "preparation.pipeline.prepare_and_check",
                ):
                    patch.setattr(f"downscaling.{name}", stop)
                patch.setattr("cgan_jax.import_keras.imported_model", stop)
                run(words)
        else:
            assert run([word.replace("data/my_region", "my_region") for word in words]) == 0, words
    monkeypatch.setattr(downscaling, "train", train_briefly, raising=False)
    exec("\n".join(blocks(page, "python")), {"__name__": "example"})


def test_the_steps_for_ones_own_region_lead_from_providers_files_to_a_comparison(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_providers_files(tmp_path).isel(valid_time=[3, 4]).to_netcdf("today.nc")
    for words in commands("own-region"):
        assert run(words) == 0, words
    assert all(Path(name).exists() for name in ("my_region.nc.png", "rain.nc", "chances.png"))
    assert len(list(Path("runs").glob("*/report.html"))) == 3


def test_the_extras_targets_and_version_that_are_named_exist():
    makefile, extras = (ROOT / "Makefile").read_text(), PROJECT["optional-dependencies"]
    for words in (words for page in PAGES for words in commands(page)):
        assert words[0].startswith(("python", "pip", "make", "--config.")) or (ROOT / words[0]).exists()
        assert words[0] != "make" or f"\n{words[1]}:" in makefile
        assert words[0] != "pip" or set(",".join(re.findall(r"\[(.*)\]", words[2])).split(",")) <= {"", *extras}
    assert all(f"`{extra}`" in PAGES["installing"].read_text() for extra in extras)
    for name in "CITATION.cff", "CHANGELOG.md", "docs/installing.md":
        assert re.search(r"(?<!cff-version: )\b\d\.\d+\.\d+", (ROOT / name).read_text())[0] == PROJECT["version"]


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page].read_text()):
        target = PAGES[page].parent / name if name else PAGES[page]
        headings = re.findall(r"^#+ (.*)", target.read_text(errors="ignore"), re.MULTILINE)
        assert anchor in ["", *(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings)]
    assert page in ("README", "CHANGELOG") or f"docs/{page}.md) |" in PAGES["README"].read_text()


def test_the_architecture_has_the_layers_of_the_import_contract():
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
    (layers,) = (contract["layers"] for contract in contracts if contract.get("containers") == ["downscaling"])
    table = PAGES["architecture"].read_text().partition("| Layer | Job |")[2].partition("\n\n")[0]
    assert [" | ".join(re.findall(r"\w+", row)) for row in re.findall(r"^\| (`.*?) \|", table, re.MULTILINE)] == layers


@pytest.mark.parametrize("page", [page for page in PAGES if page != "CHANGELOG"])
def test_the_python_names_that_a_page_shows_exist(page):
    for name in re.findall(
        r"`((?:downscaling|cgan_jax|diffusion_jax|verification)(?:\.\w+)+)", PAGES[page].read_text()
    ):
        assert name == "downscaling.families" or pkgutil.resolve_name(name)
