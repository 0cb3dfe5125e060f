"""The kinds of file that hold rows: Parquet, CSV and JSON Lines."""
