"""The locations of the four regions of Cooper et al."""

# These are the south-west corners. The paper's ranges are 9.4 degrees long, so they are read as outer edges.
CORNERS = {
    "portland": (40.55, -125.95),
    "sioux_city": (38.84, -101.43),
    "washington": (34.2, -81.72),
    "uk": (49.55, -7.45),
}
SIDE = 9.4  # In degrees. That is 940 fine cells, or 94 coarse ones.
