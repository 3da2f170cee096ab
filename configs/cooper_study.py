"""All twelve models of Cooper et al., for `downscaling study`. Append `:demo` for synthetic weather."""

from downscaling.config import Run

LOCAL = ("portland", "sioux_city", "washington", "uk")


def get_runs(variant: str = "") -> dict[str, Run]:
    names = (*LOCAL, "all_regions", "uk_hres", "uk_gmted2010", "uk_ifs_operational")
    runs = {name: Run("cgan", f"configs/{name}.py:{variant}") for name in names}
    return runs | {f"{name}_repeat": runs[name]._replace(changes={"seed": 1}) for name in LOCAL}
