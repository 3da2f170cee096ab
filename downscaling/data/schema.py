"""The names in a paired dataset."""

TARGET, COARSE_RAIN = "precipitation", "precipitation_coarse"
RAIN_FIELDS = (TARGET, COARSE_RAIN, "tp", "cp")
TERRAIN = ("elevation", "land_fraction")
FINE, COARSE = ("y", "x"), ("y_coarse", "x_coarse")
LAT_LON = ("lat", "lon", "lat_coarse", "lon_coarse")
CASE_DIMS = ("lead_time", "input_member")  # Each combination of them is another set of inputs for the same time.
