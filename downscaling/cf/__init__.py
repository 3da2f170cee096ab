"""The one interpreter of a dataset's axes, times, members, quantities, units and gaps.

Training, forecasting, `score`, `prepare` and `open_rainfall` all ask these modules what a file means. A meaning comes
from what the file states or from what the user declares. Where neither settles it, the answer is an error that names
the option to add.
"""
