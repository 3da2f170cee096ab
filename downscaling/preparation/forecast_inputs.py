"""Today's files from a provider, treated exactly as a model's training inputs were."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from downscaling import files, settings
from downscaling.errors import InputError
from downscaling.preparation.prepare import prepare
from downscaling.preparation.recipe import Recipe, checked
from downscaling.preparation.survey import identity_of, predictors
from downscaling.preparation.workers import open_workers
from downscaling.progress import log
from downscaling.readers.archives import find_files


@contextlib.contextmanager
def prepared_inputs(
    recipes: Mapping[str, str], region: str | None, used: Sequence[str], patterns: Sequence[Path], output: Path
) -> Iterator[Path]:
    """A paired dataset of the `used` predictors. It lies beside `output` until the `with` block ends well."""
    if region not in recipes and (region or len(recipes) > 1):
        raise InputError(f"The model has recipes for the regions {', '.join(recipes)}. Choose one with --region=NAME.")
    text, paths = recipes[region or next(iter(recipes))], find_files(patterns)
    try:
        recipe = settings.build(Recipe, json.loads(text))
    except (ValueError, TypeError) as error:
        raise InputError(f"The model's recipe cannot be read ({error}). Give inputs as a paired dataset.") from error
    variables = [name for name in predictors(recipe.inputs.variables) if {name, f"{name}_spread"} & set(used)]
    inputs = dataclasses.replace(recipe.inputs, paths=str(paths[0]), variables=",".join(variables))
    path = output.with_name(f".{output.name}.inputs-{files.digest(text, used, list(map(identity_of, paths)))}.nc")
    nothing = Recipe()  # A stored recipe never names files.
    recipe = dataclasses.replace(recipe, inputs=inputs, output=str(path), terrain=nothing.terrain)
    with open_workers(1, None) as workers:
        log.info(
            "%s",
            prepare(
                checked(dataclasses.replace(recipe, target=dataclasses.replace(recipe.target, paths=""))),
                workers,
                paths,
            ),
        )
    yield path
    path.unlink()
