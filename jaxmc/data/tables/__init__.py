"""Tables: CSV and its kin, Excel and Parquet."""
