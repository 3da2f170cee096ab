"""The inputs of SEWAA's generator of 24-hour rain in East Africa, for `python -m cgan_jax.import_keras`.

Each IFS field gives its ensemble mean over the day, and then its standard deviation as `<name>_sd`. The constants are
those of FCSTNorm2018 in github.com/Fenwick-Cooper/SEWAA-forecasts.
"""

from cgan_jax.keras_description import Description, Field

MEANS = [
    Field("cp", "mm/h", floor=0, is_logarithmic=True),
    Field("mcc", "1", floor=0),
    Field("sp", "Pa", 94920.0695, 5503.21222, floor=0),
    Field("ssr", "W m-2", scale=924.582703, floor=0),
    Field("t2m", "K", 298.359582, 5.64128569, floor=0),
    Field("tciw", "kg m-2", scale=2.58853221, floor=0),
    Field("tclw", "kg m-2", scale=3.47331333, floor=0),
    Field("tcrw", "kg m-2", scale=14.9663677, floor=0),
    Field("tcw", "kg m-2", scale=123.179535, floor=0),
    Field("tcwv", "kg m-2", scale=76.8535156, floor=0),
    Field("tp", "mm/h", floor=0, is_logarithmic=True),
    Field("u700", "m s-1", scale=34.5874977),
    Field("v700", "m s-1", scale=36.4571266),
]


def get_description() -> Description:
    return Description(
        predictors=[field for mean in MEANS for field in (mean, mean._replace(name=f"{mean.name}_sd", offset=0.0))],
        # The generator takes the fraction of water, which is 1 minus the fraction of land.
        static=[Field("elevation", "m", scale=10_000), Field("land_fraction", "1", offset=1, scale=-1)],
        period_hours=24,
        padding="reflect",
    )
