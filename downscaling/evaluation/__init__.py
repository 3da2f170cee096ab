"""From forecasts and observations to scores and a report."""
