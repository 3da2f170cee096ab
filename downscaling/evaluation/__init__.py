"""The scores of forecasts against observations, the baselines, and the report."""
