"""A forecast file from a trained model and new inputs, as `--mode=sample --inputs` asks for."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from downscaling.cf.declaration import FIELDS, declared_in
from downscaling.config import Config, with_overrides
from downscaling.data.paired import Source
from downscaling.data.region import Region
from downscaling.errors import InputError
from downscaling.experiment.inputs import add_adjustment, has_adjustment, open_data, training_split
from downscaling.experiment.workdir import Workdir
from downscaling.forecasting import output
from downscaling.forecasting.domain import Domain
from downscaling.forecasting.model import Model
from downscaling.forecasting.products import Products
from downscaling.forecasting.writing import MEMORY_ADVICE, Share, write_forecast
from downscaling.runtime import cluster, devices, files
from downscaling.runtime.progress import log
from downscaling.settings import DeclarationSettings, Settings, build


class Request(NamedTuple):
    """What the user has asked for."""

    inputs: Sequence[Source]
    output: Path
    command: str  # The command's fingerprint. A file at `output` is replaced only if it has the same one.
    adjust: str
    region: str | None
    share: Share | None
    wants_products: bool  # If so, they are written in place of the members.
    overrides: Mapping[str, str]  # These are the fields `inputs.*`, which say how to read the files.

    @property
    def picture(self) -> Path:
        return self.output.with_name(f"{self.output.name.removesuffix('.nc')}.png")

    def require_own_outputs(self) -> None:
        """Raises `InputError` if it would replace a file that another command wrote."""
        if self.output.exists() and output.read_attribute(self.output, "command") != self.command:
            taken = self.output
        elif self.wants_products and self.picture.exists() and not files.has_signature(self.picture, self.command):
            taken = self.picture
        else:
            return
        raise InputError(
            f"{taken} exists, and this same command did not write it. Remove it, or choose another --output."
        )


def forecast_files(model: Model, request: Request, config: Config, workdir: Workdir) -> None:
    """Writes the members or the products. It fits the adjustment first, if that is not stored yet."""
    settings = config.settings
    request.require_own_outputs()  # This gives a quick error. It is checked again under the lock.
    if (request.share or cluster.process_count() > 1) and not model.are_paired(request.inputs):
        raise InputError(
            f"{request.inputs[0]} is not a paired dataset, so several jobs cannot share it. Run 'prepare' on it first."
        )
    given = {name: text for name, text in request.overrides.items() if name.removeprefix("inputs.") in FIELDS}
    fields = with_overrides({"inputs": dataclasses.asdict(DeclarationSettings())}, given)["inputs"]
    declared = declared_in(build(DeclarationSettings, fields, "inputs."), "--config.inputs.")
    with model.open_inputs(request.inputs, declared, request.overrides, request.region, request.output) as region:
        domain = model.check_like_training(region)
        if request.adjust:
            model = _adjusted(model, region, request, config, workdir)
        elif model.adjustments:
            log.info("The inputs are not adjusted. If they are a GCM's, give --adjust=%s.", "|".join(model.adjustments))
        if request.wants_products:
            cluster.by_leader(lambda: _write_products(model, region, domain, request, settings))
        else:
            draw = model, region, settings.sample.members, settings.seed, model.schema.target.units
            options = {"command": request.command}, request.share, domain, request.require_own_outputs
            write_forecast(request.output, *draw, *options)


def _adjusted(model: Model, region: Region, request: Request, config: Config, workdir: Workdir) -> Model:
    if not has_adjustment(model, request.adjust, region) and workdir.record.exists():
        with contextlib.closing(open_data(config, workdir)) as data:
            workdir.check_data(data.record)
            folder = workdir.model if cluster.is_leader() and not (request.share and request.share.number) else None
            model = add_adjustment(model, request.adjust, region, training_split(region, data), folder)
    model = model.adjusted(request.adjust)
    model.check_adjustment(region)
    return model


def _write_products(model: Model, region: Region, domain: Domain, request: Request, settings: Settings) -> None:
    from downscaling.evaluation.report.maps import draw_products  # Matplotlib is slow to import.

    draw = region, domain, settings.sample.members, settings.seed
    frame = model.frame(*draw)
    frame = dataclasses.replace(frame, attributes=frame.attributes | {"command": request.command})
    with files.exclusively(request.output), devices.explaining_failures(MEMORY_ADVICE):
        request.require_own_outputs()
        products = Products(frame, settings.products)
        products.to_file(request.output, model.blocks(*draw, on_device=True), request.require_own_outputs)
        draw_products(request.output, region, products, request.picture, request.command)
    log.info("Wrote %s and %s.", request.output, request.picture)
