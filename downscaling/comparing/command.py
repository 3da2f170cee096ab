"""From work directories to one report, and the tables of Cooper et al. as CSV."""

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from downscaling import cluster, files
from downscaling.comparing.contests import Contest, plan_contests
from downscaling.comparing.entries import OWN_INPUTS, Entry, name_workdirs, open_entry, repeats
from downscaling.errors import InputError
from downscaling.evaluation import league, published, tables
from downscaling.evaluation.scorecard import Scorecard
from downscaling.evaluation.trial import UNFINISHED
from downscaling.progress import log
from downscaling.training.metrics import read_log

RECORD = "comparison.json"


def compare(roots: Sequence[Path], folder: Path | None, overrides: Mapping[str, str], scores: bool = True) -> None:
    """`overrides` are for `sample.*` and `evaluate.*`, whose other values are those of the first work directory.

    Without `scores` it only draws the forecasts that are missing.
    """
    if "evaluate.ablation" in overrides:
        raise InputError("A comparison trains no ablation. Give an experiment's folder ablation/ as one more model.")
    workdirs = name_workdirs(roots)
    folder = folder or Path("runs", f"compare-{_joined(list(workdirs))}")
    with contextlib.ExitStack() as stack:
        entries = []
        for name, root in workdirs.items():
            entries.append(cluster.leader_first(functools.partial(open_entry, name, root, overrides)))
            if experiment := entries[-1].experiment:
                stack.callback(experiment.study.close)
        if not (experiments := [entry.experiment for entry in entries if entry.experiment]):
            raise InputError(f"{roots[0]} is a bare model, with no data to try it on. Add a whole work directory.")
        members = min(experiment.settings.sample.members for experiment in experiments)
        settings = experiments[0].settings.evaluate
        stack.enter_context(cluster.held_by_leader(lambda: _claim(folder, workdirs)))
        contests = cluster.leader_first(lambda: plan_contests(entries, members, settings, folder))
        cluster.by_leader(lambda: _begin(folder, workdirs))
        forecasts = [{name: contest.forecast(name) for name in contest.runners} for contest in contests]
        if not scores:
            return
        cards = [c.trial.score(models, folder / UNFINISHED) for c, models in zip(contests, forecasts, strict=True)]
        cluster.by_leader(lambda: _write(entries, contests, [card for card in cards if card], folder, settings.figures))


@contextlib.contextmanager
def _claim(folder: Path, workdirs: Mapping[str, Path]) -> Iterator[None]:
    """The folder must be new, or hold a comparison of some of the same models."""
    record = folder / RECORD
    is_ours = record.exists() and set(files.read_json(record).get("workdirs", ())) & set(_relative(workdirs, folder))
    if not is_ours and folder.exists() and any(path.name != ".lock" for path in folder.iterdir()):
        raise InputError(f"{folder} holds other files, or a comparison of other models. Choose another --output.")
    with files.lock(folder / ".lock", f"Another job is using {folder}. Wait for it, or choose another --output."):
        yield


def _begin(folder: Path, workdirs: Mapping[str, Path]) -> None:
    """Earlier results go before the record changes, so that they cannot pass for these if this run is stopped."""
    for results in folder, folder / "figures":
        files.replace_listed(results, {})
    files.write_json(folder / RECORD, {"workdirs": _relative(workdirs, folder)})


def _relative(workdirs: Mapping[str, Path], folder: Path) -> list[str]:
    return [os.path.relpath(path, folder.resolve()) for path in workdirs.values()]


def _write(
    entries: Sequence[Entry], contests: Sequence[Contest], cards: Sequence[Scorecard], folder: Path, figures: str
) -> None:
    from downscaling.evaluation.reporting.page import Report, Section, render_report  # Matplotlib is slow to import.

    theirs, notes = _published(entries, cards), [note for contest in contests for note in contest.notes]
    sections, orographies, runs = [], list[league.Group](), list[league.Group]()
    for contest, card in zip(contests, cards, strict=True):
        at_home = contest.at_home()
        kinds = contest.orography_groups(), repeats(at_home)
        for found, groups in zip((orographies, runs), kinds, strict=True):
            found += [(card, [entry.name for entry in group]) for group in groups]
        variants = {entry.name for groups in kinds for group in groups for entry in group[1:]}
        visitors = [entry.name for entry in entries if not entry.experiment and entry.name in card.models]
        featured = [entry.name for entry in at_home if entry.name not in variants] + visitors or list(card.models)
        sections.append(
            Section(card, league.region_table(card, theirs), featured, list(contest.trial.predictors), None)
        )
    found_tables = league.cross_tables(cards, theirs)
    found_tables += [league.orography_table(orographies, theirs)] if orographies else []
    found_tables += [league.repeats_table(runs, theirs)] if runs else []
    notes += [published.NOTE] if theirs else []
    experiments = {entry.name: entry.experiment for entry in entries if entry.experiment}
    logs = {name: rows for name, one in experiments.items() if (rows := read_log(one.workdir.metrics))}
    warnings = [f"{name}: {warning}" for name, one in experiments.items() for warning in one.warnings]
    models = {entry.name: entry.model for entry in entries}
    page, pictures = render_report(Report(models, logs, sections, found_tables, warnings, notes), figures)
    texts = {f"{table.name}.csv": table.to_csv() for table in found_tables}
    texts["scores.csv"] = tables.to_csv({card.region.name: card.scores for card in cards})
    texts |= {"differences.csv": league.differences_to_csv(cards), "report.html": page}
    files.replace_listed(folder / "figures", pictures)
    files.replace_listed(folder, {name: text.encode() for name, text in texts.items()})
    files.remove(folder / UNFINISHED)
    print(tables.cards_to_text("test", cards))
    log.info("Wrote %s.", folder / "report.html")


def _published(entries: Sequence[Entry], cards: Sequence[Scorecard]) -> league.Published:
    theirs: dict[str, str] = {}
    for entry in entries:
        theirs[entry.name] = published.model_name(entry.model, list(theirs.values()))
    theirs |= {name + OWN_INPUTS: model + OWN_INPUTS for name, model in theirs.items()}
    return published.beside(cards, theirs)


def _joined(names: Sequence[str]) -> str:
    whole = "+".join(names)
    return whole if len(whole) <= 80 else f"{names[0][:50]}+{files.digest(names)[:8]}"
