"""`python -m downscaling compare`: every model in every region."""
