"""A run's rows as Parquet files in a cache, brought up to date as the run grows, and its verdict with them."""
