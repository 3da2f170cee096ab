"""Today's files from a provider, treated exactly as a model's training inputs were."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from downscaling import files
from downscaling.errors import InputError
from downscaling.preparation.identities import identity_of
from downscaling.preparation.prepare import prepare
from downscaling.preparation.recipe import Mismatch, stored_recipe
from downscaling.preparation.store import remove_dataset
from downscaling.preparation.survey import predictors
from downscaling.preparation.workers import HERE
from downscaling.progress import log
from downscaling.readers.archives import find_files


@contextlib.contextmanager
def prepared_inputs(
    recipes: Mapping[str, str],
    region: str | None,
    used: Sequence[str],
    patterns: Sequence[Path],
    output: Path,
    overrides: Mapping[str, str] | None = None,
    allows_holes: bool = False,
) -> Iterator[Path]:
    """Gives a paired dataset of the `used` predictors. It lies beside `output` until the `with` block ends.

    If the job is stopped or killed it stays there, so that the same command goes on with it.
    """
    if region not in recipes and (region or len(recipes) != 1):
        raise InputError(f"The model has recipes for the regions {', '.join(recipes)}. Choose one with --region=NAME.")
    text = recipes[region or next(iter(recipes))]
    recipe, paths = stored_recipe(text, overrides or {}), find_files(patterns)
    variables = [name for name in predictors(recipe.inputs.variables) if {name, f"{name}_spread"} & set(used)]
    if not variables:
        raise InputError(f"The model's recipe makes none of its predictors, {used}. Give inputs as a paired dataset.")
    key = files.digest(recipe.treatment(), used, [identity_of(path, "inputs") for path in paths])
    path = output.with_name(f".{output.name}.inputs-{key}.nc")
    inputs = dataclasses.replace(recipe.inputs, variables=",".join(variables))
    try:
        log.info("%s", prepare(dataclasses.replace(recipe, inputs=inputs, output=str(path)), HERE, paths, allows_holes))
        yield path
    except InputError as error:
        remove_dataset(path)
        if isinstance(error, Mismatch):
            raise InputError(error.message) from error
        raise
    remove_dataset(path)
